"""Matmuls of FP8 operands, with one scale each or one for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.matmul.recipe import Operand, ProductShape
from rooftile.runtime.library import cast

#: `torch._scaled_mm` needs every size to be a multiple of this, except the rows of its first operand.
MULTIPLE = 16


def multiply(a: Operand, b: Operand, product: ProductShape, bias: Tensor | None = None) -> Tensor:
    """Return a @ b.T + bias, for operands that are padded to `MULTIPLE`."""
    (left, left_scale, _), (right, right_scale, _), (rows, cols, dtype, forward) = a, b, product
    assert left is not None and right is not None and left_scale is not None and right_scale is not None
    left = left if left.shape[0] == rows else left[:rows]
    if by_row := left_scale.dim() > 0:
        left_scale, right_scale = left_scale[:rows, None], right_scale[None]
    if dtype == torch.float64 or not (left.numel() and right.numel()) or (by_row and left.is_cpu):
        # `_scaled_mm` takes none of these. Autocast leaves fp64 alone.
        exact = (left.double() @ right[:cols].double().T) * left_scale
        exact = exact * (right_scale[:, :cols] if by_row else right_scale)
        return cast(exact if bias is None else exact + bias, dtype)
    # On a CPU, `_scaled_mm` would round its operands to a 16-bit result's dtype. With row scales it writes only bf16.
    inside, out_dtype = None, torch.float32 if left.is_cpu else torch.bfloat16 if by_row else dtype
    if bias is not None and out_dtype != torch.float32:
        # `_scaled_mm` adds a bias only to a 16-bit result.
        inside, bias = F.pad(bias.to(out_dtype), (0, right.shape[0] - cols)).contiguous(), None
    # As is usual, only forward uses the matrix units' fast, less precise accumulation.
    out = torch._scaled_mm(left, right.T, left_scale, right_scale, inside, out_dtype=out_dtype, use_fast_accum=forward)
    if bias is not None:
        out = out[:, :cols] + bias
    elif cols < right.shape[0]:
        out = out[:, :cols].clone(memory_format=torch.contiguous_format)
    return cast(out, dtype)
