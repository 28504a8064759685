"""Whether a decoder may compute its rows' common prefixes once."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from rooftile.integrations.compat import _modules, _origins, _trl
from rooftile.integrations.transformers import readers
from rooftile.layer import packing
from rooftile.layer.packing import Document
from rooftile.layer.spec import LayerSpec
from rooftile.layer.survey import Span, Survey

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch

PART = "share_prefixes"


def identifying(patch: "DecoderPatch", arguments: dict[str, Any], shape: tuple[int, int]) -> dict[str, Tensor]:
    """Return the ids, and any positions, if those alone tell the call's tokens apart."""
    ids, positions = arguments.get("input_ids"), arguments.get("position_ids")
    if PART not in patch.features or arguments.get("inputs_embeds") is not None or not _is_column(ids, [shape]):
        return {}
    if positions is not None and not _is_column(positions, [shape, (1, shape[1])]):
        return {}
    return {name: x for name, x in {"ids": ids, "positions": positions}.items() if x is not None}


def _is_column(x: Any, shapes: list[tuple[int, int]]) -> bool:
    return type(x) is Tensor and x.shape in shapes and x.dtype in (torch.int32, torch.int64) and not x.is_meta


def worth_sharing(decoder: Any, survey: Survey, spans: Sequence[Span]) -> list[Document] | None:
    """Return the documents of the spans' common prefixes and of their remainders, if that saves enough."""
    if survey.identities is None or not packing.is_shared(found := packing.shared(spans, survey.identities)):
        return None
    if _trl.scores_a_token_in_several_batches():
        found = packing.shared(spans, survey.identities, packing.EXACT_MULTIPLE)
    unmasked = survey.documents is None and bool(survey.present.all())
    return found if packing.sharing_pays(found, decoder.config.hidden_size, unmasked) else None


def why_not(patch: "DecoderPatch", decoder: Any, closed: Mapping[Module, LayerSpec]) -> str | None:
    """Say why equal tokens might not get equal hidden states, or who would see that they were computed once."""
    if obstacle := why_rows_differ(decoder, closed):
        return obstacle
    findings = patch.mixing(decoder, closed)
    if findings.draws and any(x.training for x in _modules.within(decoder)):
        return "a dropout is active, and each row needs its own random numbers. Set it to 0 to share them"
    return findings.obstacle or (None if findings.chains else "the decoder works on its rows between the layers")


def why_rows_differ(decoder: Any, closed: Mapping[Module, LayerSpec]) -> str | None:
    """Name any user code that may treat a token by more than its id and its position, such as by its row."""
    if readers.is_watched_within(decoder, closed) or readers.has_own_hooks(decoder.get_input_embeddings()):
        return "a hook or another forward may treat each row in its own way, as NEFTune does"
    others = [x for child in decoder.children() if not isinstance(child, ModuleList) for x in _modules.within(child)]
    foreign = [x for x in (decoder, *others) if not _origins.is_library_code(type(x).forward)]
    return f"{type(foreign[0]).__name__} may treat each row in its own way" if foreign else None
