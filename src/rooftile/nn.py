"""Thin modules over the functions."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.objective import CrossEntropyResult
from rooftile.ops.cross_entropy.op import cross_entropy


class _Loss(torch.nn.Module):
    """Holds a function's keywords. A call may add to them or override them."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__()
        for name in options.keys() - function.__kwdefaults__.keys():
            raise TypeError(f"{type(self).__name__} takes the keywords of {function.__name__}, got {name!r}")
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class CrossEntropyLoss(_Loss):
    """`cross_entropy` with its keywords bound. Class weights are a buffer, as in `torch.nn.CrossEntropyLoss`."""

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(cross_entropy, options)
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Tensor | CrossEntropyResult:
        return cross_entropy(input, target, **{"weight": self.weight, **self.options, **options})


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` with its keywords bound. The head stays with the model, which may have tied it."""

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(linear_cross_entropy, options)
        self.register_buffer("weight", weight)

    def forward(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
    ) -> Tensor | CrossEntropyResult:
        return linear_cross_entropy(input, linear_weight, target, **{"weight": self.weight, **self.options, **options})
