"""The formula, in plain differentiable PyTorch."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops.norm.reference import rms_norm
from rooftile.runtime.library import widen


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, half_tables: bool = False
) -> tuple[Tensor, Tensor]:
    cos, sin = (widen(by_pair(table, interleaved, half_tables)[..., None, :, :]) for table in (cos, sin))
    pairs = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        turned, rest = widen(x).split([2 * pairs, x.shape[-1] - 2 * pairs], -1)
        axis = -1 if interleaved else -2
        first, second = turned.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
        return torch.cat([turned, rest], -1).to(x.dtype)

    return rotate(q), rotate(k)


def by_pair(table: Tensor, interleaved: bool, half_tables: bool) -> Tensor:
    """A view with one column for each pair of channels, and no gradient."""
    table = table.detach() if table.requires_grad else table
    if half_tables:
        return table
    return table[..., ::2] if interleaved else table[..., : table.shape[-1] // 2]


def normed_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, **norm: Any
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight, **norm), rms_norm(k, k_weight, **norm), cos, sin, half_tables=True)
