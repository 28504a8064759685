"""The formulas, in plain differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.library import norm_dtype, widen


def layer_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return _normalize(input, weight, bias, eps).to(norm_dtype(input))


def add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return _normalize(summed, weight, bias, eps).to(norm_dtype(input)), summed


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    dtype = torch.float64 if any(t is not None and t.dtype == torch.float64 for t in (weight, bias)) else widen(x).dtype
    weight, bias = (None if t is None else t.to(dtype) for t in (weight, bias))
    return F.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, eps)
