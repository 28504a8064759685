"""The PyTorch back end. It takes a block at a time, so that its fp32 temporaries stay small."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.tvd.plans import PACK
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import temporary_size


def forward(out: tuple[Tensor, Tensor | None], p: Tensor, q: Tensor, kept: Tensor | None, lines: list[int]) -> None:
    loss, signs = out
    p, q, total = p.reshape(lines), q.reshape(lines), loss.new_zeros(())
    for rows, cols, words in _blocks(p.device, *lines):
        gap = p[rows, cols].to(loss.dtype) - q[rows, cols]
        if kept is not None:
            gap.masked_fill_(~kept[rows, None], 0)
        if signs is not None:
            bits = F.pad((gap > 0).short() + 3 * (gap < 0).short(), (0, -gap.shape[1] % PACK))
            signs[rows, words] = (bits.unflatten(1, (-1, PACK)) << _shifts(bits)).sum(2, dtype=torch.int16)
        if loss.dim():
            loss.view(lines)[rows, cols] = gap.abs_().div_(2)
        else:
            total += gap.abs_().sum()
    if not loss.dim():
        torch.div(total, 2, out=loss)


def backward(out: Gradients, signs: Tensor, grad: Tensor, lines: list[int]) -> None:
    (d_p, d_q), grad = out, grad.reshape(lines) if grad.dim() else grad.expand(lines)
    for rows, cols, words in _blocks(grad.device, *lines):
        half = grad[rows, cols] / 2
        bits = (signs[rows, words, None] >> _shifts(signs)).flatten(1)[:, : half.shape[1]]
        d = half.where(bits & 2 == 0, -half).where(bits & 1 != 0, 0)
        if d_p is not None:
            d_p.view(lines)[rows, cols] = d
        if d_q is not None:
            d_q.view(lines)[rows, cols] = -d


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 2 * PACK, 2, dtype=like.dtype, device=like.device)


def _blocks(device: torch.device, rows: int, width: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each block's rows, its columns, and the words that hold their signs."""
    size = temporary_size(device)
    height = max(1, size // max(1, width))
    for row, col in itertools.product(range(0, rows, height), range(0, width, size)):
        yield slice(row, row + height), slice(col, col + size), slice(col // PACK, (col + size) // PACK)
