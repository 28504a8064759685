"""The formulas, in plain PyTorch."""

import torch
from torch import Tensor


def amax(input: Tensor) -> Tensor:
    return input.detach().abs().amax().float() if input.numel() else input.new_zeros((), dtype=torch.float32)


def row_amax(input: Tensor) -> Tensor:
    return input.detach().abs().amax(1).float() if input.numel() else input.new_zeros(len(input), dtype=torch.float32)


def scale(amax: Tensor, dtype: torch.dtype, amax_epsilon: float = 0.0, power_of_two: bool = False) -> Tensor:
    a = amax.clamp_min(amax_epsilon)
    # Both operands are tensors, because PyTorch divides a number by a tensor via the reciprocal, which rounds twice.
    factor = (torch.full_like(a, torch.finfo(dtype).max) / a).clamp_max(torch.finfo(torch.float32).max)
    if power_of_two:
        factor = (factor.view(torch.int32) & 0x7F800000).view(torch.float32)
    return factor.where(a.isfinite() & (a > 0), 1)


def cast(input: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Scale, clamp and cast. The clamp is needed because not all of PyTorch's casts saturate."""
    return (input.detach().float() * scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def quantize_fp8(
    input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, amax_epsilon: float = 0.0, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the FP8 data and the inverse scale."""
    factor = scale(amax(input), dtype, amax_epsilon, power_of_two)
    return cast(input, factor, dtype), factor.reciprocal()
