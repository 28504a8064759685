"""Describes where a tensor's rows lie in memory, so that kernels can read strided tensors without a copy."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The alignment, in elements. A run of elements that starts and ends on a multiple of it gets 16-byte loads.
ALIGN = 16


class Rows(NamedTuple):
    """Row i starts at `starts[i]`, or at `i * stride` where one stride reaches every row."""

    starts: Tensor | None
    stride: int
    col_stride: int


def rows_of(x: Tensor) -> Rows:
    if x.is_contiguous():
        return Rows(None, x.shape[-1], 1)
    levels: list[tuple[int, int]] = []
    for size, stride in _leading(x):
        if levels and levels[-1][1] == size * stride:
            size *= levels.pop()[0]
        levels.append((size, stride))
    if len(levels) <= 1:
        return Rows(None, levels[0][1] if levels else 0, x.stride(-1))
    starts = _steps(*levels[0], x.device)
    for level in levels[1:]:
        starts = starts[..., None] + _steps(*level, x.device)
    return Rows(starts, 0, x.stride(-1))


def matrix(x: Tensor) -> Tensor:
    """Return `x` as a matrix with contiguous rows: a view if possible, and otherwise a copy."""
    if x.dim() != 2:
        x = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def strided(*tensors: Tensor | None, partly: bool = False) -> tuple[list[Tensor | int | None], int]:
    """Return kernel arguments for tensors of one shape (a matrix and its row stride for each), and their `VEC`."""
    args: list[Tensor | int | None] = []
    sizes: list[int] = []
    for x in tensors:
        if x is None:
            args += None, 0
            continue
        width = stride = x.shape[-1]
        if not x.is_contiguous():
            x = matrix(x)
            stride = x.stride(0)
        args += x, stride
        sizes += width, stride
    return args, vector(*sizes, partly=partly)


def vector(*sizes: int, partly: bool = False) -> int:
    """Return a kernel's vector width `VEC`: 8 if 8 divides all these lengths and strides, and otherwise 1.

    A width of 8 allows 16-byte loads. With `partly`, the result may also be 2 or 4.
    """
    divisor = math.gcd(8, *sizes)
    return divisor if partly or divisor == 8 else 1


def flat_parts(size: int) -> list[slice]:
    """Return slices that cover a flat tensor. A long one's last `size % 8` elements get a slice of their own.

    That lets the rest use wide loads.
    """
    cut = size // 8 * 8
    return [slice(cut), slice(cut, size)] if 2**20 <= cut < size else [slice(size)]


def step(x: Tensor | None) -> int:
    """Return the stride of a tensor with one entry per row, or 0 for None or for a scalar that all rows share."""
    return 0 if x is None or x.dim() == 0 else x.stride(0)


def is_ragged(x: Tensor) -> bool:
    """Whether the rows are contiguous but some row starts or ends off an aligned boundary."""
    return x.stride(-1) == 1 and (x.shape[-1] % ALIGN != 0 or any(stride % ALIGN for _, stride in _leading(x)))


def in_step(x: Tensor, y: Tensor) -> bool:
    """Whether both tensors have contiguous rows, and corresponding rows are equally far from an aligned boundary."""
    pairs = zip(_leading(x), _leading(y), strict=True)
    return x.stride(-1) == y.stride(-1) == 1 and all((a - b) % ALIGN == 0 for (_, a), (_, b) in pairs)


def _leading(x: Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size != 1]


def _steps(size: int, stride: int, device: torch.device) -> Tensor:
    if stride == 0:
        return torch.zeros(size, dtype=torch.int64, device=device)
    return torch.arange(0, size * stride, stride, device=device)
