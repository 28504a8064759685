"""Running a decoder once for several micro-batches.

The trainer still runs each micro-batch through its own code, so every loss and metric is computed as it would be. Only
the decoder runs ahead: its first call computes the whole group, and each call returns its own rows. The gradients of
those rows are collected, and go through the layers with the group's last backward.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from rooftile.integrations import _compat
from rooftile.integrations.transformers import layers, mergeable, readers
from rooftile.integrations.transformers.grouping import Grouping
from rooftile.integrations.transformers.micro_batches import MicroBatch, Tokens
from rooftile.integrations.transformers.passes import MergedPass, run_ahead
from rooftile.integrations.transformers.planning import Planner

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch


class Window:
    """Merges the micro-batches of one optimiser step, which is one window of gradient accumulation."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._plan = planner, planner.plan
        #: The micro-batch that began the group, and those that are known to follow it.
        self._upcoming: Sequence[MicroBatch] = ()
        #: The micro-batches that run as one, or None until that is decided, and the running one's index among them.
        self._group: Sequence[MicroBatch] | None = None
        self._number = 0
        #: The group's merged passes. A reference model gets its own, so that it rounds as the trained model does.
        self._passes: dict[Hashable, MergedPass] = {}
        #: The decoders that cannot run ahead in this step.
        self._refused: set[Any] = set()

    @property
    def has_run_ahead(self) -> bool:
        """Whether the layers have run for the coming micro-batch already."""
        return bool(self._passes)

    @contextmanager
    def running(self, foresee: Callable[[], Sequence[MicroBatch]]) -> Iterator[None]:
        """Make this the current window for one micro-batch's forward and backward.

        `foresee` lists that micro-batch and those that follow it.
        """
        if self._group is None:
            self._upcoming = foresee()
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
        found = None if obstacle else self._pass_for(patch, decoder, arguments, call)
        if found is not None and self._number not in found.has_answered and (found.computes_padding or not call.leak):
            self._plan.passes -= torch.is_grad_enabled() and self._number > 0
            around.skipped_positions = not found.computes_padding
            return found.answer(self._number)
        if torch.is_grad_enabled() and decoder.training:
            self._plan.not_merged = obstacle or self._plan.not_merged
            # DDP reduces the gradients in the coming backward, so the earlier micro-batches' must be there by then.
            self._settle()
            self._group = ()
        return None

    def _pass_for(
        self, patch: Any, decoder: Any, arguments: dict[str, Any], call: readers.ModelCall
    ) -> MergedPass | None:
        key = decoder, torch.is_grad_enabled(), decoder.training, _compat.adapters_at_work(decoder)
        if key in self._passes or self._number or decoder in self._refused:
            return self._passes.get(key)
        like = arguments["input_ids"].new_empty(0, 0, 0, dtype=decoder.get_input_embeddings().weight.dtype)
        read = like, layers.closed_specs(layers.of(decoder), like)
        if obstacle := mergeable.why_not_this_decoder(patch, decoder, read[1]):
            self._plan.not_merged = obstacle
            self._refused.add(decoder)
            return None
        grouping = Grouping(patch, decoder, read, self._upcoming, bool(call.leak))
        if self._group is None:
            count, why = grouping.count_that_fits(self._planner)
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

    def _settle(self) -> None:
        while self._passes:
            self._passes.popitem()[1].settle()


_WINDOW: ContextVar[Window | None] = ContextVar("window", default=None)
current = _WINDOW.get
