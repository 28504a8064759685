"""The operands and the product of a matmul that a recipe does."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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


class ProductShape(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    #: Whether it is the layer's output, and not a gradient.
    forward: bool = False
