"""Stochastic rounding to 16 and 8 bits, in plain PyTorch. The kernel draws the same random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.adamw.operands import (
    FIRST_CODES,
    GROUP,
    NOISE_STRIDES,
    PARTS,
    SECOND_CODES,
    noise_bits,
    smallest_binade,
)

_WORD = 2**32 - 1


def uniforms(steps: Tensor, number: int, start: int, weights: Tensor) -> list[Tensor]:
    """Return uniform random numbers in (0, 1) for rounding a range of weights, first moments and second moments."""
    seed, bits = _mixed(_mixed(steps.long()) + number), noise_bits(weights.dtype)
    places = torch.arange(start, start + len(weights), device=steps.device)
    phases = ((places * stride + _mixed(seed + stride)) % 2**23 for stride in NOISE_STRIDES)
    return [((x >> 23 - bits) + 0.5) / 2**bits for x in phases]


def _mixed(x: Tensor) -> Tensor:
    """Return a 32-bit hash of each element."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return x ^ x >> 15


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the distance between the dtype's values around each fp32 value."""
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp_min(smallest_binade(dtype)) * torch.finfo(dtype).eps


def _whole(x: Tensor, uniform: Tensor) -> Tensor:
    return (x + (uniform - 0.5)).round()


def at_random(x: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    spacing = _spacing(x, dtype)
    return _whole(x / spacing, uniform) * spacing


def compensated(weight: Tensor, compensation: Tensor) -> Tensor:
    return weight.float() + compensation * (_spacing(weight.float(), weight.dtype) / PARTS)


def compensation_of(exact: Tensor, weight: Tensor, uniform: Tensor) -> Tensor:
    parts = (exact - weight.float()) / _spacing(weight.float(), weight.dtype) * PARTS
    return _whole(parts, uniform).nan_to_num(0, 0, 0)


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """Decode the flat 8-bit codes of either moment."""
    shares = _share(codes.float(), codes.dtype)
    return shares * scales.repeat_interleave(GROUP)[: len(codes)]


def encoded(x: Tensor, dtype: torch.dtype, uniform: Tensor | float = 0.5) -> tuple[Tensor, Tensor]:
    """Encode flat moments as 8-bit codes and scales. `dtype` is int8 for first moments and uint8 for second moments."""
    scales = F.pad(x.abs(), (0, -len(x) % GROUP)).view(-1, GROUP).amax(1).float()
    shares = x.abs() / scales.clamp_min(torch.finfo(torch.float32).tiny).repeat_interleave(GROUP)[: len(x)]
    most, roots = (FIRST_CODES, shares.sqrt()) if dtype == torch.int8 else (SECOND_CODES, shares.sqrt().sqrt())
    lower = (roots * most).floor().clamp_max(most - 1)
    below, above = _share(lower, dtype), _share(lower + 1, dtype)
    codes = lower + (shares - below > uniform * (above - below))
    # A positive second moment never rounds to 0, or the update would divide the first moment by eps alone.
    codes = codes * x.sign() if dtype == torch.int8 else codes.maximum(x.sign())
    return codes.nan_to_num().to(dtype), scales


def _share(codes: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return codes * codes.abs() / FIRST_CODES**2
    return (codes.square() / SECOND_CODES**2).square()
