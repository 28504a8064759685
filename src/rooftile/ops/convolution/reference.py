"""The formula, in plain differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.convolution.positions import positions_from
from rooftile.runtime.library import autocast, widen


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    batch, length, _ = input.shape
    positions = None if cu_seqlens is None else positions_from(cu_seqlens, batch, length, weight.shape[1])
    bias = None if bias is None else autocast(bias)
    return convolve(autocast(input), autocast(weight), bias, activation == "silu", positions)


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor | None) -> Tensor:
    (batch, length, _), taps = input.shape, weight.shape[1]
    if positions is None:
        positions = torch.arange(length, device=input.device).expand(batch, length)
    padded, w, place = (
        F.pad(widen(input).flatten(0, 1), (0, 0, taps - 1, 0)),
        widen(weight),
        positions.flatten()[:, None],
    )
    # Other documents are masked with `where`, since a NaN would survive a multiplication by zero.
    terms = [
        torch.where(place >= taps - 1 - tap, padded[tap : tap + batch * length], 0) * w[:, tap] for tap in range(taps)
    ]
    y = sum(terms[1:], terms[0] if bias is None else terms[0] + widen(bias))
    return torch.where(place >= 0, F.silu(y) if silu else y, 0).to(input.dtype).view(input.shape)
