"""Choosing how many micro-batches run as one, and which of their rows need no backward."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import layers, mergeable, micro_batches, sharing
from rooftile.integrations.transformers.micro_batches import MicroBatch
from rooftile.integrations.transformers.planning import Load, Planner
from rooftile.layer import graphs, packing
from rooftile.layer.arrays import np
from rooftile.layer.keeping import Level
from rooftile.layer.spec import LayerSpec
from rooftile.layer.survey import Fetch, Survey
from rooftile.runtime.tiling import ceil_div

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch

#: A pass of this many tokens keeps any GPU busy.
MOST_TOKENS = 2**15
# Where padding is computed, merging may add this share to a large pass's tokens.
_MOST_WASTE = 0.1
# A layer's forward is this share of its work if only adapters train, and less if its weights do.
_FORWARD = 0.5
# A second pass for the rows with no gradient must save this share of the work.
_LEAST_GAIN = 0.05


class Grouping:
    """Decides how to merge the coming micro-batches for one decoder."""

    def __init__(
        self,
        patch: "DecoderPatch",
        decoder: Any,
        read: tuple[Tensor, dict[Module, LayerSpec]],
        upcoming: Sequence[MicroBatch],
        reads_all: bool,
    ) -> None:
        """`read` holds an empty tensor like the decoder's hidden states, and the specs of its closed layers."""
        self._patch, self._decoder, (self._like, self._closed), self._reads_all = patch, decoder, read, reads_all
        first, longest = upcoming[0].tokens, mergeable.longest_row(decoder)
        alike = itertools.takewhile(
            lambda x: x.tokens.is_like(first) and x.tokens.input_ids.shape[1] <= longest, upcoming
        )
        self._batches = list(alike)
        self._starts = [0, *itertools.accumulate(len(x.tokens.input_ids) for x in self._batches)]

    def count_that_fits(self, planner: Planner) -> tuple[int, str]:
        """Return how many micro-batches to merge into the coming pass, and the reason if that is only one."""
        all_layers, like = layers.of(self._decoder), self._like
        specs = {x: spec for x, spec in self._closed.items() if layers.runs_our_attention(x, spec, like)}
        width, why = self._decoder.config.hidden_size, _UNLIKE
        for count in dict.fromkeys(ceil_div(len(self._batches), passes) for passes in range(1, len(self._batches))):
            together, apart = self._part(0, count), sum(self._own_tokens[:count])
            tokens, length, padded = self._tokens(together), together.present.shape[1], together.present.size
            # Prompts that recur in several micro-batches are worth a large pass, and even recomputation.
            gains = (1 + _FORWARD) * tokens < apart
            small = len(specs) == len(all_layers) and layers.are_host_bound(specs, tokens, like)
            if (tokens > MOST_TOKENS and not gains) or (tokens > (1 + _MOST_WASTE) * apart and not small):
                why = "each is large, or would be padded to the longest"
                continue
            replayed, head_tokens = (
                small and like.is_cuda,
                max(x.tokens.input_ids.numel() for x in self._batches[:count]),
            )
            size = graphs.size_for(tokens) if replayed else tokens
            load = Load(
                all_layers, specs, like, width, size, length, padded, head_tokens, not self._reads_all, replayed
            )
            if planner.fits(load, _level_of(all_layers[0], gains)):
                return count, ""
            why = "two might not fit in memory"
        return 1, why

    def idle_rows(self, count: int) -> list[bool] | None:
        """Flag the rows that need no backward in the first `count` micro-batches.

        Return None unless running those rows separately, under `no_grad`, saves enough.
        """
        group = self._batches[:count]
        if not any(x.idle for x in group):
            return None
        idle = np.array([flag for x in group for flag in x.idle or [False] * len(x.tokens.input_ids)])
        # An optimiser treats a zero gradient differently from a missing one, so at least one row must run backward.
        idle[0] &= not idle.all()
        if not idle.any():
            return None
        together = self._part(0, count)
        kept, left = (self._tokens(together.part(rows, together.present.shape[1])) for rows in (~idle, idle))
        return idle.tolist() if kept + _FORWARD * left < (1 - _LEAST_GAIN) * self._tokens(together) else None

    @cached_property
    def _survey(self) -> Survey:
        (ids, mask, positions), labels = micro_batches.joined(self._batches, self._like.device, self._reads_all)
        shape = ids.shape[0], ids.shape[1]
        # A packed batch is counted as if its documents shared nothing.
        columns = sharing.identifying(self._patch, {"input_ids": ids}, shape) if positions is None else {}
        present = ids.new_ones(shape) if mask is None else mask
        return Fetch(shape, () if labels is None else (labels,), True, present=present, **columns).survey

    @cached_property
    def _own_tokens(self) -> list[int]:
        return [self._tokens(self._part(i, i + 1)) for i in range(len(self._batches))]

    @cached_property
    def _may_share(self) -> bool:
        return sharing.why_not(self._patch, self._decoder, self._closed) is None

    def _part(self, first: int, stop: int) -> Survey:
        length = max(x.tokens.input_ids.shape[1] for x in self._batches[first:stop])
        return self._survey.part(slice(self._starts[first], self._starts[stop]), length)

    def _tokens(self, survey: Survey) -> int:
        """Count the tokens that the layers would compute."""
        spans = survey.needed_spans() if "unpad" in self._patch.features else survey.all_spans()
        documents = sharing.worth_sharing(self._decoder, survey, spans)
        return packing.count(documents if documents and self._may_share else packing.apart(spans))


_UNLIKE = "their tensors differ in kind, or RoPE's frequencies change with their lengths"


def _level_of(layer: Module, is_worth_recomputing: bool) -> Level:
    """Return the level at which a merged pass must fit."""
    asked = layers.asked_level(layer)
    if asked == "auto":
        return "inputs" if is_worth_recomputing else "all"
    return asked or "all"
