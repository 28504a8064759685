"""`grouped_linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.moe import operators, stack
from rooftile.ops.moe.operands import Product, SortedRows
from rooftile.ops.moe.stack import Groups, Stack
from rooftile.runtime import checks, layout, library
from rooftile.runtime.backends import Backend


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """Apply `F.linear` with a different weight and bias for each run of rows. Autocast acts as on `F.linear`.

    Args:
        input: (..., inputs). Its rows are counted over all leading dimensions.
        weight: (groups, outputs, inputs).
        offsets: The row at which each group ends, as `F.grouped_mm` takes them. One more entry may come first, and
            says where the first group begins. Rows in no group give zeros.
        bias: (groups, outputs).
    """
    checks.tensor("input", input, min_dims=1)
    layer = stack.checked("", input, weight, bias)
    groups, outputs, inputs = weight.shape
    if input.shape[-1] != inputs:
        raise ValueError(f"input must have shape (..., {inputs}) for this weight, got {tuple(input.shape)}")
    checks.tensor("offsets", offsets, checks.INTEGERS, device=input.device)
    if offsets.dim() != 1 or not groups <= offsets.shape[0] <= groups + 1:
        raise ValueError(f"offsets must have shape ({groups},) or ({groups + 1},), got {tuple(offsets.shape)}")
    rows = layout.matrix(library.autocast(input))
    if rows.shape[0] > stack.MAX_ROWS:
        raise ValueError(f"input must have at most {stack.MAX_ROWS} rows, got {rows.shape[0]}")
    starts = operators.checked_starts(F.pad(offsets.long(), (groups + 1 - offsets.shape[0], 0)), rows.shape[0])
    how = dispatch.select("grouped_linear", rows), offsets.shape[0] == groups
    result: Tensor = _GroupedLinear.apply(how, starts, rows, layer.weight, layer.bias)
    return result.view(*input.shape[:-1], outputs)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: tuple[Backend, bool], starts: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(starts, x if weight.requires_grad else None, weight)
        ctx.backend, ctx.from_top = how
        return Groups(ctx.backend, starts).multiply(Product(SortedRows(x), weight, bias), zeroed=True)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (starts, x, weight), needs = saved, ctx.needs_input_grad
        groups, backward = (
            Groups(ctx.backend, starts, ctx.from_top),
            Product(SortedRows(layout.matrix(grad)), weight.mT),
        )
        d_weight, d_bias, _, _ = groups.gradients(
            Stack(weight), None if x is None else SortedRows(x), backward, needs[3:]
        )
        return None, None, groups.multiply(backward, zeroed=True) if needs[2] else None, d_weight, d_bias
