"""The formulas, in plain differentiable PyTorch."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.library import widen

Name = Literal["relu_squared", "gelu", "gelu_tanh", "quick_gelu"]


def activate(input: Tensor, name: Name) -> Tensor:
    x = widen(input)
    if name == "relu_squared":
        y = x.relu().square()
    elif name == "quick_gelu":
        y = x * (1.702 * x).sigmoid()
    else:
        y = F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    return y.to(input.dtype)


def relu_squared(input: Tensor) -> Tensor:
    return activate(input, "relu_squared")
