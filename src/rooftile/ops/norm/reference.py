"""The formulas, in plain differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.library import widen


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: str = "llama",
    gate: Tensor | None = None,
) -> Tensor:
    y = _scale(_normalize(widen(input), eps), input.dtype, weight, offset, casting)
    return y if gate is None else (y * F.silu(widen(gate))).to(input.dtype)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: str = "llama",
) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return _scale(_normalize(widen(summed), eps), input.dtype, weight, offset, casting), summed


def dyt(input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = widen(weight) * torch.tanh(widen(alpha).reshape(()) * widen(input))
    return (y if bias is None else y + widen(bias)).to(input.dtype)


def poly_norm(input: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    x, w = widen(input), widen(weight)
    y = w[0] * _normalize(x**3, eps) + w[1] * _normalize(x**2, eps) + w[2] * _normalize(x, eps)
    return (y if bias is None else y + widen(bias).reshape(())).to(input.dtype)


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _scale(normed: Tensor, dtype: torch.dtype, weight: Tensor | None, offset: float, casting: str) -> Tensor:
    if weight is None:
        return normed.to(dtype)
    if casting == "llama":
        return (normed.to(dtype) * (widen(weight) + offset)).to(torch.promote_types(dtype, weight.dtype))
    return (normed * (widen(weight) + offset)).to(dtype)
