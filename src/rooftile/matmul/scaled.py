"""Matmuls of FP8 operands, each with one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.matmul.recipe import Operand, Product
from rooftile.runtime.library import cast

#: `torch._scaled_mm` takes only multiples of this, but for the rows of its first operand.
MULTIPLE = 16


def multiply(a: Operand, b: Operand, product: Product, bias: Tensor | None = None) -> Tensor:
    """a @ b.T + bias, for operands that are padded to `MULTIPLE`."""
    (left, left_scale), (right, right_scale), (rows, cols, dtype, forward) = a, b, product
    assert left is not None and right is not None and left_scale is not None and right_scale is not None
    if dtype == torch.float64 or not (left.numel() and right.numel()):
        # No matrix unit takes these. Autocast leaves fp64 alone.
        exact = (left[:rows].double() @ right[:cols].double().T) * left_scale * right_scale
        return cast(exact if bias is None else exact + bias, dtype)
    # The CPU's version would round its operands to a 16-bit result's dtype.
    inside, out_dtype = None, torch.float32 if left.is_cpu else dtype
    if bias is not None and out_dtype != torch.float32:
        # It adds a bias only to a 16-bit result.
        inside, bias = F.pad(bias.to(dtype), (0, right.shape[0] - cols)).contiguous(), None
    # As is usual, only forward lets the matrix units keep their narrow sums.
    out = torch._scaled_mm(
        left[:rows], right.T, left_scale, right_scale, inside, out_dtype=out_dtype, use_fast_accum=forward
    )
    if bias is not None:
        out = out[:, :cols] + bias
    elif cols < right.shape[0]:
        out = out[:, :cols].clone(memory_format=torch.contiguous_format)
    return cast(out, dtype)
