"""The formula, in plain differentiable PyTorch."""

import torch
from torch import Tensor

from rooftile.runtime.library import widen


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half = cos.shape[-1] // 2
    cos, sin = (widen(table.detach()[..., None, :, :half]) for table in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = widen(x).split([half, half, x.shape[-1] - 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    return rotate(q), rotate(k)
