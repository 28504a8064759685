"""The types that describe a matmul's operands and product under a recipe, such as FP8."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Role = Literal["input", "weight", "gradient"]


class Operand(NamedTuple):
    """A matrix as a recipe multiplies it: `data` times its scale or its rows' scales, perhaps padded with zeros."""

    data: Tensor | None
    scale: Tensor | None = None
    #: The matrix's largest magnitude, if it is known. Backward then casts a weight again without finding it anew.
    amax: Tensor | None = None


def saved_operands(tensors: Sequence[Tensor | None]) -> list[Operand]:
    """Rebuild the operands whose fields an autograd Function has saved one after another."""
    size = len(Operand._fields)
    return [Operand(*tensors[first : first + size]) for first in range(0, len(tensors), size)]


class ProductShape(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    #: Whether it is the layer's output, and not a gradient.
    forward: bool = False
