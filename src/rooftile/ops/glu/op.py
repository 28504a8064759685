"""`swiglu` and `geglu`. They save their inputs, and backward recomputes the activation."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops.glu import reference
from rooftile.runtime import backends, checks, library

backends.declare("swiglu", "geglu")


def swiglu(gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """`down_multiplier * silu(gate_multiplier * gate) * up`. The halves of a packed projection are read in place."""
    backend = _check(gate, up)
    multipliers = checks.number("gate_multiplier", gate_multiplier), checks.number("down_multiplier", down_multiplier)
    if backend == "torch":
        return reference.swiglu(gate, up, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    output: Tensor = _GLU.apply(gate, up, ("silu", *multipliers), backend)
    return output


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`. The halves of a packed projection are read in place."""
    backend = _check(gate, up)
    if backend == "torch":
        return reference.geglu(gate, up)
    output: Tensor = _GLU.apply(gate, up, ("gelu", 1.0, 1.0), backend)
    return output


def _check(gate: Tensor, up: Tensor) -> str:
    checks.tensor("gate", gate)
    checks.tensor("up", up, (gate.dtype,), shape=gate.shape, device=gate.device)
    return backends.select(gate)


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, options: tuple[str, float, float], backend: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend, ctx.options = backend, options
        return _glu_forward(backend, gate, up, *options)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        needs = list(ctx.needs_input_grad[:2])
        return *library.only_needed(_glu_backward(ctx.backend, *saved, grad, *ctx.options, needs), needs), None, None


@library.kernel(__package__)
def _glu_forward(backend: str, gate: Tensor, up: Tensor, activation: str, inner: float, outer: float) -> Tensor:
    return gate.new_empty(gate.shape)


@library.kernel(__package__)
def _glu_backward(
    backend: str, gate: Tensor, up: Tensor, grad: Tensor, activation: str, inner: float, outer: float, needs: list[bool]
) -> tuple[Tensor, Tensor]:
    return library.allocate_if(needs[0], gate), library.allocate_if(needs[1], up)
