"""Where a tensor's rows lie in memory, so that kernels read any strides in place."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# In elements. A run that starts and ends on such a boundary gets 16-byte loads.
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
    """x as rows of adjacent elements, one stride apart: a view where there is one, and else a copy."""
    if x.dim() != 2:
        x = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def strided(*tensors: Tensor | None, partly: bool = False) -> tuple[list[Tensor | int | None], int]:
    """Tensors of one shape as kernel arguments, a matrix and its row stride for each, and their `vector`."""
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
    """A kernel's `VEC`: 8 if that divides all these lengths and strides, which allows 16-byte loads, and else 1.

    With `partly` it may also be 2 or 4.
    """
    divisor = math.gcd(8, *sizes)
    return divisor if partly or divisor == 8 else 1


def flat_parts(size: int) -> list[slice]:
    """A flat tensor whole, or, if it is long and its length would forbid wide loads, its last few elements apart."""
    cut = size // 8 * 8
    return [slice(cut), slice(cut, size)] if 2**20 <= cut < size else [slice(size)]


def step(x: Tensor | None) -> int:
    """From one row's entry to the next. A scalar serves every row."""
    return 0 if x is None or x.dim() == 0 else x.stride(0)


def is_ragged(x: Tensor) -> bool:
    """Whether some row of adjacent elements starts or ends off an aligned boundary."""
    return x.stride(-1) == 1 and (x.shape[-1] % ALIGN != 0 or any(stride % ALIGN for _, stride in _leading(x)))


def in_step(x: Tensor, y: Tensor) -> bool:
    """Whether each row of x is as far from an aligned boundary as that row of y."""
    pairs = zip(_leading(x), _leading(y), strict=True)
    return x.stride(-1) == y.stride(-1) == 1 and all((a - b) % ALIGN == 0 for (_, a), (_, b) in pairs)


def _leading(x: Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size != 1]


def _steps(size: int, stride: int, device: torch.device) -> Tensor:
    if stride == 0:
        return torch.zeros(size, dtype=torch.int64, device=device)
    return torch.arange(0, size * stride, stride, device=device)
