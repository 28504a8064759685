"""`fp8_linear`: all three matmuls in FP8. It saves its operands' transposes, at a byte an element."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops import head
from rooftile.ops.fp8.op import is_atomic, quantize
from rooftile.runtime import backends, checks, library

backends.declare("fp8_linear", cutile=False)

# `torch._scaled_mm` takes only multiples of this, but for the rows of its first operand.
_MULTIPLE = 16


def fp8_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a scale for each tensor: e4m3 for the input and the weight, and e5m2 for the upstream gradient.

    Under autocast the result has autocast's dtype, and the operands go to FP8 straight from their own.
    """
    checks.tensor("input", input, min_dims=1)
    checks.tensor("weight", weight, device=input.device)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(f"weight must have shape (outputs, {input.shape[-1]}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, shape=weight.shape[:1], device=input.device)
    dtype = library.autocast_dtype(input)
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None and library.autocast_dtype(x) != dtype:
            checks.tensor(name, x, (dtype,))
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    how = backends.select("fp8_linear", input), is_atomic(None)
    output: Tensor = _Linear.apply(rows, weight, bias, dtype, head.needed(input, weight, bias), how)
    return output.view(*input.shape[:-1], weight.shape[0])


class _Operand(NamedTuple):
    data: Tensor
    transposed: Tensor
    scale_inv: Tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        needs: list[bool],
        how: tuple[str, bool],
    ) -> Tensor:
        x, w = _quantize(input, False, [True, needs[1]], *how), _quantize(weight, False, [True, needs[0]], *how)
        ctx.save_for_backward(x.transposed, x.scale_inv, w.transposed, w.scale_inv)
        ctx.needs, ctx.how, ctx.inputs = needs, how, input.shape[1]
        ctx.dtypes = input.dtype, weight.dtype, None if bias is None else bias.dtype
        # As is usual, only forward lets the matrix units keep their narrow sums.
        return _matmul(x.data, x.scale_inv, w.data, w.scale_inv, input.shape[0], weight.shape[0], dtype, bias, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> library.Gradients:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("double backward through fp8_linear is unsupported, and so is create_graph=True")
        x, x_scale, w, w_scale = ctx.saved_tensors
        (tokens, outputs), needs = grad.shape, ctx.needs
        d_input, d_weight, d_bias = None, None, None
        if needs[0] or needs[1]:
            g = _quantize(grad, True, needs[:2], *ctx.how)
        if needs[0]:
            d_input = _matmul(g.data, g.scale_inv, w, w_scale, tokens, ctx.inputs, ctx.dtypes[0])
        if needs[1]:
            d_weight = _matmul(g.transposed, g.scale_inv, x, x_scale, outputs, ctx.inputs, ctx.dtypes[1])
        if needs[2]:
            d_bias = grad.sum(0, dtype=library.compute_dtype(grad.dtype)).to(ctx.dtypes[2])
        return d_input, d_weight, d_bias, None, None, None


def _quantize(x: Tensor, gradient: bool, needs: list[bool], backend: str, atomic: bool) -> _Operand:
    data, transposed, scale_inv, _ = quantize(backend, x, None, atomic, None, gradient, 0.0, False, needs, _MULTIPLE)
    return _Operand(data, transposed, scale_inv)


def _matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, rows: int, cols: int, dtype: torch.dtype,
    bias: Tensor | None = None, fast: bool = False,
) -> Tensor:  # fmt: skip
    """The first `rows` and `cols` of a @ b.T + bias, for padded operands."""
    if a.is_cpu or dtype == torch.float64 or not (a.numel() and b.numel()):
        # No matrix unit takes these. Autocast leaves fp64 alone.
        product = (a[:rows].double() @ b[:cols].double().T) * a_scale * b_scale
        return (product if bias is None else product + bias).to(dtype)
    # It adds a bias only to a 16-bit result.
    inside = (
        None if bias is None or dtype == torch.float32 else F.pad(bias.to(dtype), (0, b.shape[0] - cols)).contiguous()
    )
    product = torch._scaled_mm(a[:rows], b.T, a_scale, b_scale, inside, out_dtype=dtype, use_fast_accum=fast)
    if bias is not None and inside is None:
        return product[:, :cols] + bias
    return product if cols == b.shape[0] else product[:, :cols].clone(memory_format=torch.contiguous_format)
