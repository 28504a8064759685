"""`fp8_linear`: all three matmuls in FP8. It saves its operands' transposes, at a byte an element."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.matmul import scaled
from rooftile.matmul.linear import Linear
from rooftile.matmul.recipe import Operand, Product
from rooftile.ops import dispatch
from rooftile.ops.fp8.launches import Cast
from rooftile.ops.fp8.op import checked_format, is_atomic, quantize
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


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
    linear = Linear(tensor_scaling(input), input.shape[-1], *library.gradient_dtypes(input, weight, bias))
    output: Tensor = _Linear.apply(rows, weight, bias, dtype, linear)
    return output.view(*input.shape[:-1], weight.shape[0])


class TensorScaling(NamedTuple):
    """The recipe of `fp8_linear`."""

    backend: Backend
    cast: Cast
    gradient_cast: Cast

    def operands(self, x: Tensor, plain: bool, transposed: bool, gradient: bool = False) -> tuple[Operand, Operand]:
        out = quantize(self.backend, x, None, self.gradient_cast if gradient else self.cast, [plain, transposed])
        return Operand(out.data, out.scale_inv), Operand(out.transposed, out.scale_inv)

    def multiply(self, a: Operand, b: Operand, product: Product, bias: Tensor | None = None) -> Tensor:
        return scaled.multiply(a, b, product, bias)


def tensor_scaling(input: Tensor) -> TensorScaling:
    """The recipe for a layer with such an input."""
    atomic, formats = is_atomic(None), [checked_format(input.device, None, wide) for wide in (False, True)]
    casts = [Cast(dtype, atomic, multiple=scaled.MULTIPLE) for dtype in formats]
    return TensorScaling(dispatch.select("fp8_linear", input), *casts)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, linear: Linear
    ) -> Tensor:
        output, x_t, w_t = linear.forward(input, weight, bias, dtype)
        ctx.save_for_backward(*x_t, *w_t)
        ctx.linear = linear
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> library.Gradients:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("double backward through fp8_linear is unsupported, and so is create_graph=True")
        linear, saved, (tokens, outputs) = ctx.linear, ctx.saved_tensors, grad.shape
        g, g_t = linear.upstream(grad)
        d_input = linear.input_gradient(g, Operand(*saved[2:]), tokens)
        d_weight = linear.weight_gradient(g_t, Operand(*saved[:2]), outputs)
        return d_input, d_weight, linear.bias_gradient(grad), None, None
