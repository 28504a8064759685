"""The recurrent mixers' states during sampling. A prompt's samples start from copies of that prompt's states."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import DeltaOperands
from rooftile.layer.recurrent.history import BatchHistory
from rooftile.layer.recurrent.mixers import Filter
from rooftile.ops.convolution.op import convolve


class PromptHistory:
    """The `History` for prefill. It records each convolution's last inputs, and each delta rule's final state."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self._history, self.states = BatchHistory(sizes, None, device), list[Tensor]()
        self._sizes, self._ends = (
            torch.tensor(x, device=device)[:, None] for x in (sizes, [*itertools.accumulate(sizes)])
        )

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        back = torch.arange(filter.weight.shape[1] - 1, 0, -1, device=x.device)
        self.states.append(x[0, (self._ends - back).clamp_min(0)].where((back <= self._sizes)[..., None], 0))
        return self._history.convolve(x, filter)

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        output, states = self._history.delta_rule_with_states(operands, True)
        self.states.append(states)
        return output


class RowHistory:
    """The `History` for one decoding step. It updates the states in place, as a CUDA graph needs."""

    def __init__(self, states: Sequence[Tensor]) -> None:
        self._states = iter(states)

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        window = torch.cat([earlier := next(self._states), x], 1)
        earlier.copy_(window[:, 1:])
        return convolve(window, *filter, None)[:, -1:]

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        return delta_rule.step(DeltaOperands(*[x[:, 0] for x in operands]), next(self._states))[:, None]
