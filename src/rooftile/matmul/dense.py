"""Matmuls in the operands' own precision, by the vendor's library."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.devices import has_widening_matmul
from rooftile.runtime.library import cast

# 16-bit operands are converted to fp32 in blocks of this size, so that no copy rivals a head's workspace.
_WIDENED = 4096


def write(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    """out = a @ b + bias. Without a bias, `out` may be fp32 where the operands are 16-bit."""
    if bias is not None:
        torch.addmm(bias, a, b, out=out)
    elif out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif has_widening_matmul(out.device):
        torch.mm(a, b, out.dtype, out=out)
    else:
        add(out.zero_(), a, b)


def add(out: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> None:
    """out += factor * a @ b, where `out` may be fp32 and the operands 16-bit."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, alpha=factor)
    elif has_widening_matmul(out.device):
        torch.addmm(out, a, b, alpha=factor, out_dtype=out.dtype, out=out)
    else:
        for row in range(0, a.shape[0], _WIDENED):
            for k in range(0, a.shape[1], _WIDENED):
                left, right = a[row : row + _WIDENED, k : k + _WIDENED], b[k : k + _WIDENED]
                out[row : row + _WIDENED].addmm_(left.to(out.dtype), right.to(out.dtype), alpha=factor)


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a @ b in this dtype. An fp32 product of 16-bit operands is never rounded to 16 bits."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype if dtype == torch.float32 and a.itemsize == 2 else a.dtype)
    write(out, a, b)
    return cast(out, dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear`'s result, but never as a view, which a Function's caller could not change in place."""
    return F.linear(input, weight) if bias is None else F.linear(input, weight, bias).detach()


def input_gradient(grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Return the gradient of an input that several linear layers share. The matmuls accumulate it in place."""
    total = cast(torch.matmul(grads[0], weights[0]), grads[0].dtype)
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        as_rows(total).addmm_(as_rows(grad), weight)
    return total


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]
