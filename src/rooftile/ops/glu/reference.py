"""The formulas, in plain differentiable PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.library import widen


def swiglu(gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    return (down_multiplier * F.silu(gate_multiplier * widen(gate)) * widen(up)).to(gate.dtype)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.gelu(widen(gate), approximate="tanh") * widen(up)).to(gate.dtype)
