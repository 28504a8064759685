"""`swiglu` and `geglu`. They save their inputs, and backward recomputes the activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops.glu import reference
from rooftile.runtime import backends, checks, layout, library

backends.declare("swiglu", "geglu")


def swiglu(gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """`down_multiplier * silu(gate_multiplier * gate) * up`. The halves of a packed projection are read in place."""
    if dtensor.among(gate, up):
        function = partial(swiglu, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
        return dtensor.map_rows(function, {"gate": gate, "up": up}, {}, whole=None)
    backend = _check("swiglu", gate, up)
    multipliers = checks.number("gate_multiplier", gate_multiplier), checks.number("down_multiplier", down_multiplier)
    if backend == "torch":
        return reference.swiglu(gate, up, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    output: Tensor = _GLU.apply(gate, up, ("silu", *multipliers), backend)
    return output


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`. The halves of a packed projection are read in place."""
    if dtensor.among(gate, up):
        return dtensor.map_rows(geglu, {"gate": gate, "up": up}, {}, whole=None)
    backend = _check("geglu", gate, up)
    if backend == "torch":
        return reference.geglu(gate, up)
    output: Tensor = _GLU.apply(gate, up, ("gelu", 1.0, 1.0), backend)
    return output


def glu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """A linear layer on `swiglu` ("silu") or `geglu` ("gelu"), whose input is not saved but recomputed."""
    backend = _check("swiglu" if activation == "silu" else "geglu", gate, up)
    if backend == "torch" or not weight.requires_grad or library.autocast_dtype(weight) != gate.dtype:
        return F.linear(swiglu(gate, up) if activation == "silu" else geglu(gate, up), weight, bias)
    bias = None if bias is None else library.autocast(bias)
    output: Tensor = _GLULinear.apply(gate, up, library.autocast(weight), bias, (activation, 1.0, 1.0), backend)
    return output


def _check(op_name: str, gate: Tensor, up: Tensor) -> str:
    checks.tensor("gate", gate)
    checks.tensor("up", up, (gate.dtype,), shape=gate.shape, device=gate.device)
    return backends.select(op_name, gate)


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, options: tuple[str, float, float], backend: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend, ctx.options = backend, options
        return _glu_forward(backend, gate, up, *options)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        needs = [*ctx.needs_input_grad[:2], False]
        return *library.only_needed(_glu_backward(ctx.backend, *saved, grad, *ctx.options, needs), needs), None


class _GLULinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...], backend: str
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.backend, ctx.options = backend, options
        return F.linear(_glu_forward(backend, gate, up, *options), weight, bias)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (gate, up, weight), needs = saved, [*ctx.needs_input_grad[:2], True]
        d_gate, d_up, product = _glu_backward(ctx.backend, gate, up, grad @ weight, *ctx.options, needs)
        grad = layout.matrix(grad)
        d_weight, d_bias = grad.T @ layout.matrix(product), grad.sum(0) if ctx.needs_input_grad[3] else None
        return *library.only_needed((d_gate, d_up, d_weight), needs), d_bias, None, None


@library.kernel(__package__)
def _glu_forward(backend: str, gate: Tensor, up: Tensor, activation: str, inner: float, outer: float) -> Tensor:
    return gate.new_empty(gate.shape)


@library.kernel(__package__)
def _glu_backward(
    backend: str, gate: Tensor, up: Tensor, grad: Tensor, activation: str, inner: float, outer: float, needs: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """The two gradients, and forward's result once more."""
    d_gate, d_up, product = (library.allocate_if(need, gate) for need in needs)
    return d_gate, d_up, product
