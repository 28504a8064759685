"""One call of a decoder: its masks, and the layout in which its layers get their tokens.

All the state of a call lives here. It reaches the layers inside their masks, so no module is changed.
"""

from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _modules, _torch, _transformers, _trl
from rooftile.integrations.transformers import flash, layers, masks, mixers, mixing, readers, sharing
from rooftile.integrations.transformers.attention_forms import SHARED
from rooftile.integrations.transformers.masks import Mask
from rooftile.layer import graphs, packing
from rooftile.layer.arrays import np
from rooftile.layer.layout import Layout, sent_to
from rooftile.layer.packing import Document
from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.fixed import FixedHistory, least_filler
from rooftile.layer.recurrent.history import BatchHistory
from rooftile.layer.recurrent.mixers import GatedDelta, History
from rooftile.layer.recurrent.on_device import DeviceHistory
from rooftile.layer.spec import Attention, LayerSpec, projections
from rooftile.layer.survey import Fetch, Span, Survey
from rooftile.ops.attention.reach import Reach, cut_where_changed
from rooftile.runtime import capture
from rooftile.runtime.devices import is_capturing
from rooftile.sampling.cache import CannotSample

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch

# The last layer skips the tokens whose results nobody reads, if they are at least this share of all tokens.
_LEAST_UNREAD = 1 / 8


class DecoderCall:
    def __init__(self, patch: "DecoderPatch", decoder: Any, kwargs: dict[str, Any], usual_arguments: bool) -> None:
        self.patch, self.decoder, self.layers, self._arguments = patch, decoder, layers.of(decoder), kwargs
        self.model_call, self._may_stay_packed = readers.call_around(decoder), usual_arguments
        self._recorded = readers.recorded_outputs(decoder, kwargs)
        self._fills_cache = readers.fills_cache(decoder, kwargs)
        self.made_a_mask = self.has_documents = self._has_padding = False
        #: Whether the layers skip padding even under a mask that our attention cannot follow.
        self.takes_any_pattern = False
        #: A mask of ones that the decoder has been given in place of none.
        self.all_present: Tensor | None = None
        #: The layout of the batch as it was given, or the reason why we cannot describe it.
        self._given: Layout | str | None = None
        #: The layout of the packed row that the layers compute, or None if they compute the batch as it is.
        self.packed: Layout | None = None
        #: Whether the tokens stay packed from the first layer to the last.
        self.chained = False
        #: The indices of the tokens that the last layer must finish, if the others are not read.
        self.wanted: Tensor | None = None
        #: The spec of each closed layer (one that calls no module), for the embeddings' dtype and device.
        self.closed: dict[Module, LayerSpec] = {}
        self.like: Tensor | None = None
        self.graphs: graphs.Graphs | None = None
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}
        self._histories: dict[tuple[int, torch.device], History] = {}
        #: The sizes of the documents before a hybrid's filler, if its row is filled for CUDA graphs.
        self._before_filler: list[int] = []

    def mask(self, config: Any, mask_function: Any, attention_mask: Tensor | None = None, **sizes: Any) -> Any:
        """Answer transformers' request for a mask. A decoder makes one for each kind of layer."""
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        self.made_a_mask, implementation = True, getattr(config, _transformers.IMPLEMENTATION)
        present = None if attention_mask is self.all_present else attention_mask
        make = ALL_MASK_ATTENTION_FUNCTIONS[implementation]
        own = cache(partial(make, config=config, mask_function=mask_function, attention_mask=present, **sizes))
        pattern, shape = masks.pattern_of(mask_function, masks.Pattern()), (sizes["batch_size"], sizes["q_length"])
        if pattern and pattern.window == 0 and set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
            # Qwen2-MoE asks for a windowed mask even if no layer has a window.
            return None
        foreign = ""
        if pattern is None or not pattern.causal or (pattern.window is not None and pattern.window <= 0):
            foreign, pattern = "its mask is not causal, windowed, padded or packed", masks.Pattern()
            if not self.takes_any_pattern or present is None or self.model_call.cache is not None:
                return self._declined(own, foreign)
        at_start = all(type(sizes.get(name)) is int and not sizes[name] for name in ("q_offset", "kv_offset"))
        if not at_start or sizes["kv_length"] != shape[1]:
            return self._declined(own, "it has cached keys")
        if present is not None and present.shape != shape:
            return self._declined(own, "its mask has another shape than its tokens")
        if self._given is None:
            self.like = torch.empty(0, 0, 0, dtype=sizes["dtype"], device=sizes["device"])
            self._given = self._lay_out(config, shape, present, pattern.documents)
        if isinstance(self._given, str):
            return self._declined(own, self._given)
        if (kept := self.model_call.cache) is not None:
            # `generate` gives a lone prompt no mask, and some attention is then not causal.
            return Mask(self._given, own, pattern.window, True, self, kept)
        if foreign:
            skips = self.packed is not None and self.packed.sources is None
            return Mask(self._given, own, call=self, foreign=foreign) if skips else self._declined(own, foreign)
        window = pattern.window if (pattern.window or 0) <= shape[1] else None
        skipped = implementation == "sdpa" and bool(sizes.get("allow_is_causal_skip"))
        unmasked = skipped and window is None and pattern.documents is None and not self._has_padding
        mask = Mask(self._given, own, window, unmasked, self)
        if mask.plain and self.packed is None:
            self.patch.activity.ran("scaled_dot_product_attention")
            if self._obstacle or self._is_compiled:
                return None
        return self._declined(own, self._obstacle) if self._obstacle else mask

    def recurrent_mask(self, own: Any) -> Any:
        """Return what a recurrent layer gets in place of its own mask, which only marks the padding."""
        if not isinstance(self._given, Layout) or not isinstance(own, Tensor | None):
            return own
        return Mask(self._given, lambda: own, call=self, cache=self.model_call.cache)

    def history(self, layout: Layout, device: torch.device) -> History:
        if (key := (layout.size, device)) not in self._histories:
            if layout.size > layout.tokens:
                self._histories[key] = FixedHistory.of(self._before_filler, layout.size, device)
            elif is_capturing(device):
                self._histories[key] = DeviceHistory(layout.shape, layout.reach.bounds, device)
            else:
                self._histories[key] = BatchHistory(*layout.sizes_and_parents(), device)
        return self._histories[key]

    @property
    def reaches_the_layers(self) -> bool:
        return not self._obstacle and not self._is_compiled

    def table(self, table: Tensor) -> Tensor:
        """Pack a per-position tensor, such as RoPE's cos. All layers get the same tensors, so each is packed once."""
        assert self.packed is not None
        if table.requires_grad:
            return self.packed.pack(table)
        if id(table) not in self._tables:
            self._tables[id(table)] = table, self.packed.pack(table)
        return self._tables[id(table)][1]

    def _declined(self, own: Any, reason: str) -> Any:
        self.patch.activity.fell_back(reason, expected=reason.startswith("FlashAttention"))
        # The layers that get this mask will not pack their tokens.
        self.unchain()
        return own()

    def unchain(self) -> None:
        """Stop keeping the tokens packed between layers, because some layer needs the batch as it is.

        Prefixes are no longer shared either, since rows that began alike may differ after that layer.
        """
        self.chained = self._may_stay_packed = False
        if self.packed is not None and self.packed.sources is not None:
            self.packed = self.graphs = self.wanted = None

    @cached_property
    def _obstacle(self) -> str | None:
        return self.patch.why_masks_are_not_handed_on(self.decoder)

    @cached_property
    def _is_compiled(self) -> bool:
        return any(_modules.is_compiled(x) for x in self.layers)

    def _lay_out(self, config: Any, shape: Any, present: Tensor | None, documents: Tensor | None) -> Layout | str:
        assert self.like is not None
        self.has_documents = documents is not None
        if self.reaches_the_layers:
            like, known = self.model_call.read_already or (None, {})
            fits = like is not None and layers.is_like(like, self.like)
            self.closed = known if fits else layers.closed_specs(self.layers, self.like)
        survey = None if is_capturing(self.like.device) else self._survey(shape, present, documents)
        if has_mask := present is not None:
            self._has_padding = survey is None or not survey.present.all()
            if not self._has_padding:
                # A row must get the same kernel whether or not its batch has padding, or KL would start above 0.
                present = present if self.model_call.by_trl and _trl.compares_log_probabilities() else None
            elif self._has_no_formula(config, survey):
                return "some padding sees no token, where eager attention reads the future, and its result may be read"
        if flash.is_flash(getattr(config, _transformers.IMPLEMENTATION)) and (
            obstacle := self._why_flash_differs(config, shape, survey, documents)
        ):
            return obstacle
        reach = Reach(present=present) if documents is None else Reach(True, None, *cut_where_changed(documents))
        given = Layout(shape, reach)
        if not self._obstacle:
            computed = None if survey is None else self._documents(survey)
            if survey is not None and computed is not None:
                self.packed = Layout.of(survey, computed, self.like.device)
            self._plan_graphs(self.packed or given, self.like)
            self.chained = self.packed is not None and self._may_chain()
            if survey is not None and (has_mask or computed) and self.graphs is None:
                self._plan_last_layer(survey, computed, self.like.device)
        return given

    def _survey(self, shape: tuple[int, int], present: Tensor | None, documents: Tensor | None) -> Survey | None:
        """Copy the batch's tokens to the host. This is the call's only sync with the device.

        A batch with no mask waits for the copy only if it is the first such batch, or the previous one had prefixes
        worth sharing. Otherwise this returns None.
        """
        several = (shape[0] > 1 or documents is not None) and shape[1] >= packing.SHORTEST
        columns = sharing.identifying(self.patch, self._arguments, shape) if several and self._may_stay_packed else {}
        if present is None and (not columns or _torch.is_faking()):
            return None
        last = None if present is not None else self.patch.last_unmasked
        waits = last is None or bool(sharing.worth_sharing(self.decoder, last.survey, last.survey.all_spans()))
        fetch = Fetch(shape, self.model_call.labels, waits, present=present, documents=documents, **columns)
        if present is None:
            self.patch.last_unmasked = fetch
        return fetch.survey if waits else None

    def _why_flash_differs(
        self, config: Any, shape: Any, survey: Survey | None, documents: Tensor | None
    ) -> str | None:
        assert self.like is not None
        if self._has_padding or is_capturing(self.like.device):
            has_window = bool(getattr(config, "sliding_window", None))
            return flash.why_not_with_padding(survey, bool(self._why_padding_is_read()), has_window)
        return flash.why_not_without_padding(self._arguments, shape, documents)

    def _has_no_formula(self, config: Any, survey: Survey | None) -> bool:
        """Whether a query that sees no key may affect the result under eager attention.

        Our kernel gives such a query zeros, but eager attention with no sinks gives it the mean of the whole row.
        """
        if getattr(config, _transformers.IMPLEMENTATION) != "eager" or self.patch.has_sinks:
            return False
        if survey is None:
            return True
        length, (widest_gap, labelled_gap) = survey.present.shape[1], survey.widest_gaps()
        reach = min(length, getattr(config, "sliding_window", None) or length)
        return labelled_gap >= reach or (widest_gap >= reach and bool(self._why_padding_is_read()))

    def _documents(self, survey: Survey) -> list[Document] | None:
        """Return the documents that the layers compute, or None if they compute the batch as it is."""
        if self._has_padding:
            from_start = not survey.present[:, 0].all() and self._padding_leaves_a_state()
            needed = packing.apart(spans := survey.needed_spans(not self.patch.always_unpads, from_start))
            if packing.count(needed) < survey.present.size and self._may_skip_padding(survey):
                return self._shared(survey, spans) or needed
        return self._shared(survey, survey.all_spans())

    def _padding_leaves_a_state(self) -> bool:
        found = [x for x in map(layers.recurrent_mixer, self.layers) if x is not None] if self.patch.is_hybrid else []
        return not all((patch := mixers.patch_of(x)) and patch.keeps_zeros(x) for x in found)

    def _shared(self, survey: Survey, spans: list[Span]) -> list[Document] | None:
        if (documents := sharing.worth_sharing(self.decoder, survey, spans)) is None:
            return None
        obstacle = self._why_layers_need_the_batch or sharing.why_not(self.patch, self.decoder, self.closed)
        if obstacle is None and not self._may_chain():
            obstacle = "the layers' own results are returned"
        if obstacle is not None:
            self.patch.features[sharing.PART].fell_back(obstacle, expected=True)
            return None
        self.patch.features[sharing.PART].ran("common prefixes once")
        return documents

    def _why_padding_is_read(self) -> str | None:
        return None if self.patch.always_unpads else self._reader

    @cached_property
    def _reader(self) -> str | None:
        return readers.why_padding_is_read(self.decoder, self.model_call, self._recorded, self.closed)

    def _may_skip_padding(self, survey: Survey) -> bool:
        if (activity := self.patch.features.get("unpad")) is None:
            return False
        if reader := self._why_padding_is_read():
            activity.fell_back(f'{reader}. If zeros will do there, pass unpad="always"', expected=True)
        elif any(x.shape != survey.present.shape for x in self.model_call.labels):
            activity.fell_back("its labels have another shape than its mask")
        elif obstacle := self._why_layers_need_the_batch:
            activity.fell_back(obstacle, expected=self._fills_cache and not self.decoder.training)
        else:
            activity.ran("unpad")
            self.model_call.skipped_positions = True
            return True
        return False

    def _plan_last_layer(self, survey: Survey, computed: list[Document] | None, device: torch.device) -> None:
        """Let the last layer skip the unlabelled tokens after its attention, from where on no token affects another."""
        usual = survey.labelled is not None and all(x.shape == survey.present.shape for x in self.model_call.labels)
        if not usual or "unpad" not in self.patch.features or not self.layers or self.layers[-1] not in self.closed:
            return
        if any(x.recipe is not None for x in projections(self.closed[self.layers[-1]])):
            # FP8's scales would depend on the labels.
            return
        wanted, tokens = np.flatnonzero(survey.labelled), survey.present.size  # type: ignore[arg-type]
        if computed is not None:
            wanted, tokens = np.unique(packing.sources(computed, tokens)[wanted]), packing.count(computed)
        if not 0 < len(wanted) <= (1 - _LEAST_UNREAD) * tokens or self._reader or self._why_layers_need_the_batch:
            return
        if self._may_chain():
            self.wanted, self.model_call.skipped_positions = sent_to(device, wanted), True

    @cached_property
    def _why_layers_need_the_batch(self) -> str | None:
        if self._fills_cache:
            return "it fills a cache: pass use_cache=False"
        if self._arguments.get(SHARED) is not None or self._arguments.get(f"return_{SHARED}"):
            return "the keys and values that its layers share are given or returned"
        for layer in [x for x in self.layers if x not in self.closed]:
            if any(map(_modules.is_compiled, _modules.within(layer))):
                return "its layers are compiled, and each batch would have a new size"
            # What a wrapper or a hook on the layer itself sees is still padded.
            if any(map(readers.is_watched, _modules.within(_modules.unwrapped(layer))[1:])):
                return "a hook or another forward watches the inside of a layer"
        return (
            self.patch.why_mixers_are_unknown(self.decoder) if self.patch.is_hybrid else None
        ) or self._mixing.obstacle

    @cached_property
    def _mixing(self) -> mixing.MixingFindings:
        return self.patch.mixing(self.decoder, self.closed)

    def _may_chain(self) -> bool:
        watched = any(map(readers.is_watched, self.layers)) or "hidden_states" in self._recorded
        return not watched and self._may_stay_packed and self._mixing.chains

    def _plan_graphs(self, layout: Layout, like: Tensor) -> None:
        """If the layers are small enough for CUDA graphs, pack their tokens into a row of one of a few fixed sizes."""
        tokens = layout.tokens or layout.shape[0] * layout.shape[1]
        activity = self.patch.features.get("graphs")
        if activity is None or not 0 < tokens <= graphs.MOST_TOKENS:
            return
        if not capture.is_available(like.device) or is_capturing(like.device):
            return
        if any(_modules.is_sharded(x) for x in self.layers):
            activity.fell_back("the weights are sharded, and so move in memory", expected=True)
        elif len(self.closed) < max(1, len(self.layers)):
            activity.fell_back("a layer calls modules of its own, such as experts or hooked ones", expected=True)
        elif obstacle := self._why_mixers_cannot_be_captured(layout, like):
            activity.fell_back(obstacle, expected=True)
        elif layers.are_host_bound(self.closed, tokens, like):
            if obstacle := self._why_layers_need_the_batch:
                activity.fell_back(obstacle, expected=True)
                return
            if self.patch.is_hybrid:
                self._before_filler = layout.sizes_and_parents()[0]
                tokens += least_filler(len(self._before_filler))
            self.packed = layout.filled_to(graphs.size_for(tokens), like.device)
            self.graphs = self.patch.graphs_on(like.device)

    def _why_mixers_cannot_be_captured(self, layout: Layout, like: Tensor) -> str | None:
        kinds = {type(spec.mixer.body): layer for layer, spec in reversed(self.closed.items())}
        if Attention in kinds and not layers.runs_our_attention(kinds[Attention], self.closed[kinds[Attention]], like):
            return "the layers run their own attention"
        if GatedDelta in kinds and not delta_rule.runs_in_fla(like):
            return "the delta rule runs in plain PyTorch"
        is_shared = self.patch.is_hybrid and layout.sources is not None
        return "recurrent mixers start from a shared prefix" if is_shared else None


class SamplingCall(DecoderCall):
    """A call that `sample` makes. The tokens are already laid out, and any fallback raises `CannotSample`."""

    def _declined(self, own: Any, reason: str) -> Any:
        raise CannotSample(reason)

    def _lay_out(self, config: Any, shape: Any, present: Tensor | None, documents: Tensor | None) -> Layout | str:
        assert self.like is not None
        if self._obstacle or self._is_compiled:
            return self._obstacle or "the layers are compiled"
        self.closed = layers.closed_specs(self.layers, self.like)
        obstacle = self._why_layers_need_the_batch or sharing.why_rows_differ(self.decoder, self.closed)
        return obstacle or Layout(shape, Reach())
