"""Running a decoder once for several micro-batches.

The trainer still runs each micro-batch through its own code, so every loss and metric is computed as it would be. Only
the decoder runs ahead: its first call computes the whole group, and each call returns its own rows. The gradients of
those rows are collected, and go through the layers with the group's last backward.

Under FSDP2 each call of a layer is a collective, so the ranks make every decision here together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from rooftile.integrations.compat import _modules, _peft
from rooftile.integrations.transformers import layers, mergeable, ranks, readers
from rooftile.integrations.transformers.grouping import Grouping
from rooftile.integrations.transformers.micro_batches import MicroBatch, Tokens
from rooftile.integrations.transformers.passes import MergedPass, run_ahead
from rooftile.integrations.transformers.planning import Planner
from rooftile.integrations.transformers.ranks import Ranks

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch


class Window:
    """Merges the micro-batches of one optimiser step, which is one window of gradient accumulation."""

    def __init__(self, planner: Planner, sharded: Module | None, everyone: Ranks) -> None:
        """`sharded` is the trained model, if FSDP2 shards it."""
        self._planner, self._plan, self._sharded = planner, planner.plan, sharded
        self._ranks = Ranks() if sharded is None else everyone
        #: The micro-batch that began the group, and those that are known to follow it.
        self._upcoming: Sequence[MicroBatch] = ()
        #: The micro-batches that run as one, or None until that is decided, and the running one's index among them.
        self._group: Sequence[MicroBatch] | None = None
        self._number = 0
        #: The group's merged passes. A reference model gets its own, so that it rounds as the trained model does.
        self._passes: dict[tuple[Any, ...], MergedPass] = {}
        #: The decoders that cannot run ahead in this step.
        self._refused: set[Any] = set()
        self._has_given_up = False

    @property
    def has_run_ahead(self) -> bool:
        """Whether the layers have run for the coming micro-batch already."""
        return bool(self._passes)

    @property
    def awaits_backward(self) -> bool:
        """Whether the running micro-batch has been given rows that it may yet backpropagate through."""
        return any(x.needs_backward and self._number in x.has_answered for x in self._passes.values())

    @contextmanager
    def running(self, foresee: Callable[[], Sequence[MicroBatch]]) -> Iterator[None]:
        """Make this the current window for one micro-batch's forward and backward.

        `foresee` lists that micro-batch and those that follow it.
        """
        if self._group is None:
            self._upcoming = self._common(foresee())
        token = _WINDOW.set(self)
        self._plan.micro_batches += 1
        self._plan.passes += 1
        try:
            yield
        finally:
            _WINDOW.reset(token)
        self._number += 1
        if self._number >= len(self._group or ()):
            self._settle()
            self._group, self._number = None, 0

    def answer(self, patch: "DecoderPatch", decoder: Any, arguments: dict[str, Any]) -> Any:
        """Return the result of a decoder's call from a merged pass, or None if the call must run by itself."""
        group = self._upcoming if self._group is None else self._group
        if len(group) < 2 and not any(x.idle for x in group):
            return None
        given, around = Tokens._make(map(arguments.get, Tokens._fields)), readers.call_around(decoder)
        call = replace(around, leak=readers.why_result_is_read(decoder, around))
        obstacle = mergeable.why_not_this_call(patch, decoder, arguments, call)
        if obstacle is None and not group[self._number].foresaw(given, () if call.leak else call.labels):
            obstacle = "the model is called with other tokens or labels than the batch's"
        obstacle = self._ranks.obstacle(obstacle)
        found = None if obstacle else self._pass_for(patch, decoder, arguments, call)
        if found is not None and self._can_answer(found, call):
            if self._sharded is not None and self._number:
                ranks.call_outer_units(decoder, given.input_ids)
            if self._sharded is not None and found.needs_backward:
                ranks.zero_outer_gradients(decoder)
            self._plan.passes -= torch.is_grad_enabled() and self._number > 0
            around.skipped_positions = not found.computes_padding
            return found.answer(self._number)
        if torch.is_grad_enabled() and decoder.training:
            self._plan.not_merged = obstacle or self._plan.not_merged
            self._stop_merging(self.awaits_backward)
        return None

    def give_up(self) -> None:
        """Merge no more in this step, after the running micro-batch's first forward has failed."""
        self._stop_merging(False)
        self._passes, self._has_given_up = {}, True

    def _stop_merging(self, awaits_backward: bool) -> None:
        # DDP reduces the gradients in the coming backward, so the earlier micro-batches' must be there by then. FSDP2
        # allows no backward within a forward, and can reduce them afterwards.
        if self._sharded is None and not awaits_backward:
            self._settle()
        self._group = ()

    def _common(self, upcoming: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        if self._has_given_up:
            return ()
        if self._sharded is None:
            return upcoming
        # A rank would call the layers once more than the others for its rows that need no backward.
        return [x._replace(idle=None) for x in upcoming[: int(self._ranks.least(len(upcoming))[0])]]

    def _can_answer(self, found: MergedPass, call: readers.ModelCall) -> bool:
        can = self._number not in found.has_answered and (found.computes_padding or not call.leak)
        return bool(self._ranks.least(can)[0])

    def _pass_for(
        self, patch: Any, decoder: Any, arguments: dict[str, Any], call: readers.ModelCall
    ) -> MergedPass | None:
        key = decoder, torch.is_grad_enabled(), decoder.training, _peft.adapters_at_work(decoder)
        if key in self._passes or self._number or decoder in self._refused:
            return self._passes.get(key)
        ids, embeddings = arguments["input_ids"], decoder.get_input_embeddings()
        # FSDP2 may cast the weights as it gathers them.
        like = ids.new_empty(0, 0, 0, dtype=(embeddings(ids[:1, :1]) if self._sharded else embeddings.weight).dtype)
        read = like, layers.closed_specs(layers.of(decoder), like)
        obstacle = self._why_not_sharded_so(decoder) or mergeable.why_not_this_decoder(patch, decoder, read[1])
        if obstacle := self._ranks.obstacle(obstacle):
            self._plan.not_merged = obstacle
            self._refused.add(decoder)
            return None
        grouping = Grouping(patch, decoder, read, self._upcoming, bool(call.leak))
        if self._group is None:
            count, why = grouping.count_that_fits(self._planner)
            if (agreed := int(self._ranks.least(count)[0])) < count:
                count, why = agreed, ranks.ELSEWHERE
            self._plan.not_merged = why if len(self._upcoming) > 1 else self._plan.not_merged
            self._group = self._upcoming[:count]
        idle = grouping.idle_rows(len(self._group)) if torch.is_grad_enabled() else None
        if len(self._group) < 2 and idle is None:
            return None
        largest = max(x.tokens.input_ids.numel() for x in self._group)
        ahead = readers.ModelCall(decoder, (), None, call.by_trl, first=call, head_tokens=largest, read_already=read)
        output = run_ahead(patch, decoder, arguments, self._group, ahead, idle)
        if list(output) != ["last_hidden_state"]:
            self._plan.not_merged = "the decoder returns more than its hidden states"
            return None
        self._plan.idle_rows += sum(idle or ())
        self._passes[key] = MergedPass(output, self._group, bool(call.leak))
        return self._passes[key]

    def _why_not_sharded_so(self, decoder: Any) -> str | None:
        if self._sharded is not None:
            return ranks.why_units_are_unknown(decoder)
        return "the weights are sharded" if any(map(_modules.is_sharded, [decoder, *layers.of(decoder)])) else None

    def _settle(self) -> None:
        while self._passes:
            (decoder, *_), merged = self._passes.popitem()
            if self._sharded is not None and merged.has_gradients:
                ranks.gather_outer_units(self._sharded, decoder)
            merged.settle()


_WINDOW: ContextVar[Window | None] = ContextVar("window", default=None)
current = _WINDOW.get
