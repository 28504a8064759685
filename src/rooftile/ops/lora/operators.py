"""The operators of linear layers with adapters. Their tensors are contiguous, and weights have the input's dtype."""

from typing import Any

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.ops.dispatch import LORA
from rooftile.ops.lora import fused, launches
from rooftile.ops.lora import torch as in_pytorch
from rooftile.ops.lora.launches import Adapters, Sums, unfilled_reduced
from rooftile.runtime import operators
from rooftile.runtime.backends import Backend


def _allocate_outputs(_: Backend, input: Tensor, weights: list[Tensor], *rest: Any) -> tuple[list[Tensor], Tensor]:
    return [input.new_empty(*input.shape[:-1], w.shape[0]) for w in weights], unfilled_reduced(input, *rest[1:3])


@operators.define("lora_forward", _allocate_outputs)
def forward(
    backend: Backend,
    input: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    adapters: Adapters,
    dtype: torch.dtype,
) -> tuple[list[Tensor], Tensor]:
    """Return the layers' outputs, and the adapters' low-rank activations (`reduced`) in `dtype`.

    Each base layer's sums are made in the order of its own matmul, so that a B of zeros leaves its output unchanged.
    """
    if all(x is None for x in biases) and (found := fused.outputs(backend, input, weights, adapters, dtype)):
        return list(found[0]), found[1]
    outputs = [dense.linear(input, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    reduced = unfilled_reduced(input, adapters, dtype)
    _update(backend, reduced, input, outputs, adapters, False)
    return outputs, reduced


def added_to(
    backend: Backend, input: Tensor, outputs: list[Tensor], adapters: Adapters, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """Like `forward`, but add the adapters in place to base layers' outputs that are already computed."""
    reduced = unfilled_reduced(input, adapters, dtype)
    _update(_in_place_backend(backend, input), reduced, input, outputs, adapters, False)
    # PyTorch 2.11's compiler gives no gradient to an output that was last written in place.
    return [x.clone() for x in outputs] if torch.compiler.is_compiling() else outputs, reduced


def reduce(input: Tensor, adapters: Adapters, dtype: torch.dtype) -> Tensor:
    """Return only the adapters' low-rank activations, for when backward needs them but nothing needs the outputs."""
    in_pytorch.reduce(reduced := unfilled_reduced(input, adapters, dtype), input, adapters)
    return reduced


def _allocate_gradients(
    _: Backend, reduced: Tensor | None, grads: list[Tensor], weights: list[Tensor], *rest: Any
) -> tuple[Tensor | None, Tensor | None]:
    d_input = grads[0].new_empty(*grads[0].shape[:-1], weights[0].shape[1]) if weights else None
    return d_input, None if reduced is None else torch.empty_like(reduced)


@operators.define("lora_backward", _allocate_gradients)
def backward(
    backend: Backend, reduced: Tensor | None, grads: list[Tensor], weights: list[Tensor], adapters: Adapters
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input (None if `weights` is empty) and of the low-rank activations."""
    if found := fused.input_gradient(backend, reduced, grads, weights, adapters):
        return found[0][0], found[1]
    d_input = dense.input_gradient(grads, weights) if weights else None
    if reduced is None:
        return d_input, None
    _update(backend, d_reduced := torch.empty_like(reduced), d_input, grads, adapters, True)
    return d_input, d_reduced


def backward_added_to(
    backend: Backend, reduced: Tensor, grads: list[Tensor], d_input: Tensor | None, adapters: Adapters
) -> Tensor:
    """Like `backward`, but add the adapters' part in place to a `d_input` that the base layers have computed."""
    _update(_in_place_backend(backend, reduced), d_reduced := torch.empty_like(reduced), d_input, grads, adapters, True)
    return d_reduced


def _in_place_backend(backend: Backend, like: Tensor) -> Backend:
    """Choose PyTorch under a compiler or a dispatch mode, which need operators, and ours may not work in place."""
    return backend if operators.may_skip_dispatcher([like]) else "torch"


def _allocate_adapters(
    _: Backend, sums: Sums, grads: list[Tensor], adapters: Adapters, needs: list[bool]
) -> list[Tensor]:
    matrices = [x for pair in zip(adapters.a, adapters.b, strict=True) for x in pair]
    return [torch.empty_like(x) for x, need in zip(matrices, needs, strict=True) if need]


@operators.define("lora_gradients", _allocate_adapters)
def gradients(backend: Backend, sums: Sums, grads: list[Tensor], adapters: Adapters, needs: list[bool]) -> list[Tensor]:
    """Return the adapters' gradients that `needs` asks for. `needs` has entries for each adapter's A and B in turn."""
    found = _allocate_adapters(backend, sums, grads, adapters, needs)
    remaining = iter(found)
    out = [next(remaining) if need else None for need in needs]
    if backend == "torch":
        in_pytorch.gradients(out, grads, sums, adapters)
    else:
        launches.gradients(LORA.launcher(backend, sums.reduced.device), out, grads, sums, adapters)
    return found


def _update(backend: Backend, reduced: Tensor, *args: Any) -> None:
    if not len(reduced):
        return
    if backend == "torch" or not reduced.numel():
        in_pytorch.update(reduced, *args)
    else:
        launches.update(LORA.launcher(backend, reduced.device), reduced, *args)
