"""A recipe says how a linear layer's three matmuls are done."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Role = Literal["input", "weight", "gradient"]


class Operand(NamedTuple):
    """A matrix as a recipe multiplies it: `data` times its scale or its rows' scales, perhaps padded with zeros.

    A weight that FP8 has yet to cast has its amax as its `scale`, or None.
    """

    data: Tensor | None
    scale: Tensor | None = None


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
