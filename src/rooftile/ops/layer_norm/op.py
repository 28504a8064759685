"""`layer_norm` and `add_layer_norm`. They save no statistics, since backward reads each row anyway."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.layer_norm import launches, reference
from rooftile.ops.layer_norm.launches import LayerNormOperands, LayerNormOptions
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend
from rooftile.runtime.library import allocate_if


def layer_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension, also under autocast. The weight and the bias may have any dtype."""
    if dtensor.among(input, weight, bias):
        companions: dict[str, Any] = {"weight": (weight, ()), "bias": (bias, ())}
        return dtensor.map_rows(partial(layer_norm, eps=eps), {"input": input}, companions)
    options, backend = _checked(input, weight, bias, eps), dispatch.select("layer_norm", input, weight, bias)
    if backend == "torch":
        return reference.layer_norm(input, weight, bias, eps)
    output: Tensor = LayerNormFunction.apply(input, None, None, weight, bias, options, backend)
    return output


def add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Return `layer_norm(input + residual)` in `input`'s dtype, and the sum itself in the promoted dtype."""
    if dtensor.among(input, residual, weight, bias):
        companions: dict[str, Any] = {"weight": (weight, ()), "bias": (bias, ())}
        return dtensor.map_rows(partial(add_layer_norm, eps=eps), {"input": input, "residual": residual}, companions)
    options = _checked(input, weight, bias, eps)
    checks.tensor("residual", residual, shape=input.shape, device=input.device)
    backend = dispatch.select("add_layer_norm", input, residual, weight, bias)
    if backend == "torch":
        return reference.add_layer_norm(input, residual, weight, bias, eps)
    output, summed = LayerNormFunction.apply(input, residual, None, weight, bias, options, backend)
    return output, summed if input.requires_grad or residual.requires_grad else summed.detach()


def _checked(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> LayerNormOptions:
    checks.tensor("input", input, min_dims=1)
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None:
            checks.tensor(name, x, shape=input.shape[-1:], device=input.device)
    return LayerNormOptions(library.norm_dtype(input), checks.number("eps", eps, 0))


class LayerNormFunction(torch.autograd.Function):
    recomputed = 1

    @staticmethod
    def recompute(ctx: Any) -> tuple[Tensor, Tensor | None]:
        x, *others = ctx.saved_tensors
        return _layer_norm_forward(ctx.backend, x, LayerNormOperands(x, None, *others), ctx.options)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        gate: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: LayerNormOptions,
        backend: Backend,
    ) -> Tensor | tuple[Tensor, Tensor]:
        output, summed = _layer_norm_forward(
            backend, input, LayerNormOperands(input, residual, gate, weight, bias), options
        )
        ctx.save_for_backward(input if summed is None else summed, gate, weight, bias)
        ctx.backend, ctx.options = backend, options
        ctx.dtypes = input.dtype, input.dtype if residual is None else residual.dtype
        if summed is None:
            return output
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return output, summed

    @staticmethod
    @library.first_order
    def backward(
        ctx: Any, saved: tuple[Tensor, ...], grad: Tensor | None, d_sum: Tensor | None = None
    ) -> library.Gradients:
        needs = list(ctx.needs_input_grad[:5])
        if grad is None:
            return d_sum, d_sum if needs[1] else None, None, None, None, None, None
        # The input and the residual get the same gradient, which is written once if their dtypes agree.
        shared = needs[0] and needs[1] and ctx.dtypes[0] == ctx.dtypes[1]
        needs[1] = needs[1] and not shared
        d_input, d_residual, *others = _layer_norm_backward(
            ctx.backend, grad, d_sum, LayerNormOperands(saved[0], None, *saved[1:]), ctx.options, ctx.dtypes, needs
        )
        return d_input, d_input if shared else d_residual, *others, None, None


@dispatch.LAYER_NORM.operator(launches.forward, taped=True)
def _layer_norm_forward(
    backend: Backend, like: Tensor, operands: LayerNormOperands, options: LayerNormOptions
) -> tuple[Tensor, Tensor | None]:
    residual = operands.residual
    summed = None if residual is None else allocate_if(True, like, torch.promote_types(like.dtype, residual.dtype))
    return like.new_empty(like.shape, dtype=options.dtype), summed


@dispatch.LAYER_NORM.operator(launches.backward, taped=True)
def _layer_norm_backward(
    backend: Backend,
    grad: Tensor,
    d_sum: Tensor | None,
    saved: LayerNormOperands,
    options: LayerNormOptions,
    dtypes: tuple[torch.dtype, torch.dtype],
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    d_gate, d_weight, d_bias = map(allocate_if, needs[2:], saved[2:])
    return allocate_if(needs[0], grad, dtypes[0]), allocate_if(needs[1], grad, dtypes[1]), d_gate, d_weight, d_bias
