"""The KV cache and recurrent states of the rows that are sampled together. A prompt's samples share its keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.layer.recurrent.mixers import History
from rooftile.ops.attention import op as attention
from rooftile.ops.attention.launches import Scoring
from rooftile.ops.attention.reach import Reach
from rooftile.ops.decoding.op import decode
from rooftile.ops.decoding.places import Places
from rooftile.sampling.states import PromptHistory, RowHistory


class CannotSample(ValueError):
    """The reason why a model or a call needs transformers' `generate`."""


class Prefill(NamedTuple):
    """A call that computes some prompts, packed into one row. Their keys go to the cache's slots from `first` on."""

    first: int
    reach: Reach
    history: PromptHistory


class Cache:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        #: The cached keys and values of each attention layer, in the order in which the layers are called.
        self._pools: list[tuple[Tensor, Tensor]] = []
        self._call: Prefill | Places | None = None
        #: The recurrent mixers' states, each with an entry for each row.
        self.states: list[Tensor] = []
        self._history: History = RowHistory([])
        #: How many attention layers and how many recurrent mixers have run in the model's current call.
        self.attended = self.recurred = 0

    @property
    def slot_bytes(self) -> int:
        return sum(x[0].nbytes for pair in self._pools for x in pair)

    def begin(self, call: Prefill | Places) -> None:
        self._call, self.attended, self.recurred = call, 0, 0
        self._history = call.history if isinstance(call, Prefill) else RowHistory(self.states)

    def keep_states(self, rows: list[int]) -> None:
        # The states are replaced one by one, so that only one of them exists twice at a time.
        for i, state in enumerate(self.states):
            self.states[i] = state[torch.tensor(rows, device=state.device)]

    def history(self) -> History:
        self.recurred += 1
        return self._history

    def attend(
        self, window: int | None, scoring: Scoring, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Add the new keys and values to the cache, and attend.

        The inputs are (batch, heads, length, channels), and the result is (batch, length, heads, channels).
        """
        (q, k, v), call = attention.checked_heads(q, k, v), self._call
        if self.attended == len(self._pools):
            keys, values = (x.new_empty(self._slots, x.shape[1], x.shape[3]) for x in (k, v))
            self._pools.append((keys, values))
        pools = self._pools[self.attended]
        self.attended += 1
        if isinstance(call, Places):
            return decode((q[:, :, 0], k[:, :, 0], v[:, :, 0]), pools, sinks, call, window, scoring)[:, None]
        assert call is not None
        for pool, x in zip(pools, (k, v), strict=True):
            pool[call.first : call.first + x.shape[2]] = x[0].transpose(0, 1)

        return attention.attend((q, k, v), sinks, call.reach._replace(window=window), *scoring).transpose(1, 2)
