"""`swiglu` and `geglu`. They save their inputs, and backward recomputes the activation."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.dispatch import GLU
from rooftile.ops.glu import launches, reference
from rooftile.ops.glu.launches import Activation
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend

SWIGLU, GEGLU = Activation("silu"), Activation("gelu")
Name = Literal["swiglu", "geglu"]
ACTIVATIONS: dict[Name, Activation] = {"swiglu": SWIGLU, "geglu": GEGLU}


def swiglu(gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """Return `down_multiplier * silu(gate_multiplier * gate) * up`.

    `gate` and `up` may be the halves of one projection's output, which are read without a copy.
    """
    if dtensor.among(gate, up):
        function = partial(swiglu, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
        return dtensor.map_rows(function, {"gate": gate, "up": up}, {}, whole=None)
    backend = checked_backend(gate, up, SWIGLU)
    multipliers = checks.number("gate_multiplier", gate_multiplier), checks.number("down_multiplier", down_multiplier)
    if backend == "torch":
        return reference.swiglu(gate, up, gate_multiplier=gate_multiplier, down_multiplier=down_multiplier)
    output: Tensor = _GLU.apply(gate, up, Activation("silu", *multipliers), backend)
    return output


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `gelu(gate, approximate="tanh") * up`.

    `gate` and `up` may be the halves of one projection's output, which are read without a copy.
    """
    if dtensor.among(gate, up):
        return dtensor.map_rows(geglu, {"gate": gate, "up": up}, {}, whole=None)
    backend = checked_backend(gate, up, GEGLU)
    if backend == "torch":
        return reference.geglu(gate, up)
    output: Tensor = _GLU.apply(gate, up, GEGLU, backend)
    return output


def checked_backend(gate: Tensor, up: Tensor, activation: Activation) -> Backend:
    checks.tensor("gate", gate)
    checks.tensor("up", up, (gate.dtype,), shape=gate.shape, device=gate.device)
    return dispatch.select("swiglu" if activation.function == "silu" else "geglu", gate)


class _GLU(torch.autograd.Function):
    recomputed = 1

    @staticmethod
    def recompute(ctx: Any) -> tuple[Tensor]:
        gate, up = ctx.saved_tensors
        return (glu_forward(ctx.backend, gate, up, ctx.activation),)

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation, backend: Backend) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend, ctx.activation = backend, activation
        return glu_forward(backend, gate, up, activation)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (gate, up), needs = saved, [False, *ctx.needs_input_grad[:2]]
        return *glu_backward(ctx.backend, gate, up, grad, ctx.activation, needs)[1:], None, None


@GLU.operator(launches.forward, taped=True)
def glu_forward(backend: Backend, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return gate.new_empty(gate.shape)


@GLU.operator(launches.backward, taped=True)
def glu_backward(
    backend: Backend, gate: Tensor, up: Tensor, grad: Tensor, activation: Activation, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Allocate the recomputed forward result and the gradients of `gate` and `up`, each only if `needs` asks for it."""
    product, d_gate, d_up = [library.allocate_if(need, gate) for need in needs]
    return product, d_gate, d_up
