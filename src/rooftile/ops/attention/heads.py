"""Tensors of (batch, heads, length, channels), as the attention kernels take them."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from rooftile.runtime import layout

#: Kernels count positions, and windows around them, in 32 bits.
MAX_LENGTH = 2**29


class Saved(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    output: Tensor
    #: Each query's logsumexp, in base 2.
    lse: Tensor


def adjacent(x: Tensor) -> Tensor:
    """Return `x`, copied unless its channels are contiguous and the offsets within a tile fit in 32 bits."""
    return x if x.stride(3) == 1 and x.stride(2) < 2**23 else x.contiguous()


def with_strides(tensors: list[Any]) -> tuple[list[Any], int]:
    """Return kernel arguments (each tensor or None, followed by its first three strides) and their common `VEC`."""
    args: list[Any] = []
    common = 0
    for x in tensors:
        if x is None:
            args += None, 0, 0, 0
        else:
            strides = x.stride()[:3]
            args += x, *strides
            common = math.gcd(common, x.shape[3], *strides)
    return args, layout.vector(common)


def as_one_row(x: Tensor) -> Tensor:
    """Join the batch's sequences end to end. This is a view if length precedes heads in memory, as in most models."""
    return x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)


def as_rows(x: Tensor, batch: int, length: int) -> Tensor:
    """Undo `as_one_row`."""
    return x.transpose(1, 2).reshape(batch, length, x.shape[1], x.shape[3]).transpose(1, 2)
