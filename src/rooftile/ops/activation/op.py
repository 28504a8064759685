"""`relu_squared`, and the GELUs of plain MLPs. They save only their input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.activation import launches, reference
from rooftile.ops.activation.reference import Name
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def relu_squared(input: Tensor) -> Tensor:
    """Return `relu(input) ** 2`."""
    return activate(input, "relu_squared")


def activate(input: Tensor, name: Name) -> Tensor:
    if dtensor.among(input):
        return dtensor.map_rows(partial(activate, name=name), {"input": input}, {}, whole=None)
    checks.tensor("input", input)
    backend = dispatch.select("relu_squared", input)
    if backend == "torch":
        return reference.activate(input, name)
    output: Tensor = _Activation.apply(input, name, backend)
    return output


class _Activation(torch.autograd.Function):
    recomputed = 1

    @staticmethod
    def recompute(ctx: Any) -> tuple[Tensor]:
        return (_activate(ctx.backend, ctx.saved_tensors[0], None, ctx.function),)

    @staticmethod
    def forward(ctx: Any, input: Tensor, name: Name, backend: Backend) -> Tensor:
        ctx.save_for_backward(input)
        ctx.backend, ctx.function = backend, name
        return _activate(backend, input, None, name)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        return _activate(ctx.backend, saved[0], grad, ctx.function), None, None


@dispatch.ACTIVATION.operator(launches.activate, taped=True)
def _activate(backend: Backend, input: Tensor, grad: Tensor | None, name: Name) -> Tensor:
    return input.new_empty(input.shape)
