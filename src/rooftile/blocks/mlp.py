"""The second half of a gated MLP: the activation, and the linear layer on it, whose input is recomputed in backward."""

from typing import Any

import torch
from torch import Tensor

from rooftile.matmul.linear import Linear
from rooftile.matmul.recipe import Operand, Recipe
from rooftile.ops.glu import op as glu
from rooftile.ops.glu.launches import Activation
from rooftile.runtime import layout, library
from rooftile.runtime.backends import Backend


def can_recompute(gate: Tensor, up: Tensor, weight: Tensor, activation: Activation) -> bool:
    """Whether `glu_linear` serves, and saves anything: a frozen layer keeps no input anyway."""
    on_kernels = glu.checked_backend(gate, up, activation) != "torch"
    return on_kernels and weight.requires_grad and library.autocast_dtype(weight) == gate.dtype


def glu_linear(
    gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, recipe: Recipe
) -> Tensor:
    linear = Linear(recipe, weight.shape[1], gate.dtype, *library.gradient_dtypes(weight, bias))
    backend = glu.checked_backend(gate, up, activation)
    output: Tensor = _GLULinear.apply(gate, up, weight, bias, (linear, activation, backend))
    return output.view(*gate.shape[:-1], weight.shape[0])


class _GLULinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[Linear, Activation, Backend]
    ) -> Tensor:
        linear, activation, backend = ctx.how = how
        product = layout.matrix(glu.glu_forward(backend, gate, up, activation))
        x, _ = linear.recipe.operands(product, True, False)
        output, w_t = linear.forward(x, weight, bias, product.shape[0], gate.dtype)
        ctx.save_for_backward(gate, up, *w_t)
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (linear, activation, backend), (gate, up, *w_t), (tokens, outputs) = ctx.how, saved, grad.shape
        g, g_t = linear.upstream(grad)
        d_product = linear.input_gradient(g, Operand(*w_t), tokens).view(gate.shape)
        needs = [True, *ctx.needs_input_grad[:2]]
        product, d_gate, d_up = glu.glu_backward(backend, gate, up, d_product, activation, needs)
        del d_product
        assert product is not None
        _, product_t = linear.recipe.operands(layout.matrix(product), False, True)
        return d_gate, d_up, linear.weight_gradient(g_t, product_t, outputs), linear.bias_gradient(grad), None
