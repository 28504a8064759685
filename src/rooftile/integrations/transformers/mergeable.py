"""Checking that micro-batches can be merged: each must get the same result, and no other code may see a difference."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules, _transformers
from rooftile.integrations.transformers import flash, layers, readers
from rooftile.integrations.transformers.calls import DOCUMENT_KEYWORDS, LOSS_KEYWORDS
from rooftile.layer.spec import LayerSpec, attends

_PER_TOKEN = "input_ids", "attention_mask", "position_ids"
# Other kinds of RoPE choose their frequencies by the batch's longest row, once that passes a threshold.
_FIXED_ROPE = "default", "linear", "llama3", "yarn", "proportional"


def why_not_this_call(patch: Any, decoder: Any, arguments: dict[str, Any], call: readers.ModelCall) -> str | None:
    # A recurrent mixer reads the keywords that mark documents. They can be dropped only if the positions mark the same
    # documents.
    by_positions = arguments.get("attention_mask") is None and arguments.get("position_ids") is not None
    ignored = LOSS_KEYWORDS | DOCUMENT_KEYWORDS if by_positions or not patch.is_hybrid else LOSS_KEYWORDS
    for name, x in arguments.items():
        if name in _PER_TOKEN:
            if x is not None and (type(x) is not Tensor or x.dim() != 2):
                return f"its {name} are not a plain (batch, length)"
        elif name not in ignored and not isinstance(x, bool | None) and x is not patch.signature.defaults.get(name):
            return f"the decoder is given {name}"
    if flash.is_flash(getattr(decoder.config, _transformers.IMPLEMENTATION)) and any(
        arguments.get(name) is not None for name in ("position_ids", *DOCUMENT_KEYWORDS)
    ):
        return "FlashAttention finds documents only in a batch of one row"
    if not layers.of(decoder) or not isinstance(getattr(decoder.get_input_embeddings(), "weight", None), Tensor):
        return "the decoder has no usual layers and embeddings"
    if recorded := readers.recorded_outputs(decoder, arguments):
        return "a router's balancing loss is per micro-batch" if "router_logits" in recorded else _RECORDED
    if readers.fills_cache(decoder, arguments) or False in (arguments.get("return_dict"), decoder.config.return_dict):
        return "the decoder returns a cache or a tuple"
    if (mask := arguments.get("attention_mask")) is None:
        return None
    # Eager attention gives a padded position that sees no token the mean of its row, and merging lengthens the row.
    averages = getattr(decoder.config, _transformers.IMPLEMENTATION) == "eager" and not patch.has_sinks
    if call.leak:
        return "eager attention's results at the padding may be read" if averages else None
    unsafe = (mask == 0) | F.pad(mask[:, :-1] == 0, (1, 0)) if averages else mask == 0
    if any(x.shape != mask.shape or bool((unsafe & (x.to(mask.device) != -100)).any()) for x in call.labels):
        return "a label depends on the padding"
    return None


_RECORDED = "the layers' own results are returned"


def why_not_this_decoder(patch: Any, decoder: Any, closed: Mapping[Module, LayerSpec]) -> str | None:
    all_layers, embeddings = layers.of(decoder), decoder.get_input_embeddings()
    if any(map(_modules.is_compiled, all_layers)):
        return "the layers are compiled"
    if _hooks.has_global_hooks() or readers.is_watched_within(decoder, closed) or readers.has_own_hooks(embeddings):
        return "a hook or another forward would see them together, as NEFTune's would"
    if any(getattr(x, "scale_grad_by_freq", False) for x in _modules.within(embeddings)):
        return "the embeddings' gradients are scaled by each batch's counts"
    unknown = not all(attends(closed.get(x)) for x in all_layers) and patch.why_mixers_are_unknown(decoder)
    obstacle: str | None = unknown or patch.obstacle(decoder) or patch.mixing(decoder, closed).obstacle
    return obstacle


def longest_row(decoder: Any) -> float:
    """Return the greatest length up to which RoPE's frequencies do not depend on the batch's longest row."""
    settings = getattr(decoder.config, "rope_parameters", None) or {}
    limits: list[Any] = [torch.inf]
    for kind in settings, *(x for x in settings.values() if isinstance(x, dict)):
        if kind.get("rope_type", "default") not in _FIXED_ROPE or "long_mscale" in kind:
            limits += [kind.get("original_max_position_embeddings"), decoder.config.max_position_embeddings]
    return float(min(x for x in limits if x is not None))
