"""A recipe says how a linear layer's three matmuls are done."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Role = Literal["input", "weight", "gradient"]


class Operand(NamedTuple):
    """A matrix as a recipe multiplies it: `data` times its scale or its rows' scales, perhaps padded with zeros."""

    data: Tensor | None
    scale: Tensor | None = None
    #: Its largest magnitude, if that is known. A weight that backward casts again then need not be searched.
    amax: Tensor | None = None


def saved_operands(tensors: Sequence[Tensor | None]) -> list[Operand]:
    """Those that a Function has saved one after another."""
    size = len(Operand._fields)
    return [Operand(*tensors[first : first + size]) for first in range(0, len(tensors), size)]


class Product(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    #: Whether it is the layer's output, and not a gradient.
    forward: bool = False


class Recipe(Protocol):
    def operands(self, x: Tensor, plain: bool, transposed: bool, role: Role = "input") -> tuple[Operand, Operand]:
        """A matrix and its transpose. One that is not asked for has no data."""

    def multiply(self, a: Operand, b: Operand, product: Product, bias: Tensor | None = None) -> Tensor:
        """a @ b.T + bias."""
