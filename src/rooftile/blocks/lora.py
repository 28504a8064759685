"""A gated MLP with low-rank adapters, under one backward. The activation's result is recomputed, not saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.glu import op as glu
from rooftile.ops.glu.launches import Activation
from rooftile.ops.lora.group import Backward, Group, Projection, flatten, forward
from rooftile.ops.lora.op import project
from rooftile.runtime import library
from rooftile.runtime.backends import Backend


def gated_mlp(input: Tensor, gate_up: Sequence[Projection], down: Projection, op: glu.Name) -> Tensor:
    """`gate_up` is the two projections, or one that packs them."""
    input = library.autocast(input).contiguous()
    backend = dispatch.select(op, input)
    if backend == "torch":
        return project(getattr(glu, op)(*_halves(project(input, gate_up))), [down])[0]
    (first, first_tensors), (last, last_tensors) = flatten(gate_up, input), flatten([down], input)
    block = _Block(first, len(first_tensors), last, glu.ACTIVATIONS[op], backend)
    output: Tensor = _GatedMLP.apply(input, block, *first_tensors, *last_tensors)
    return output


class _Block(NamedTuple):
    first: Group
    #: How many of the tensors are the first group's.
    cut: int
    last: Group
    activation: Activation
    backend: Backend


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, block: _Block, *tensors: Any) -> Tensor:
        first, cut, last, activation, backend = block
        projected, first_saved = forward(first, input, tensors[:cut])
        gate, up = _halves(projected)
        (output,), last_saved = forward(last, glu.glu_forward(backend, gate, up, activation), tensors[cut:])
        ctx.save_for_backward(input if first.saves_input else None, gate, up, *first_saved, *last_saved)
        ctx.block, ctx.saved_cut = block, len(first_saved)
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (first, cut, last, activation, backend), (input, gate, up, *rest) = ctx.block, saved
        input_needs, _, *needs = ctx.needs_input_grad
        down = Backward(last, rest[ctx.saved_cut :], [grad], True)
        assert down.d_input is not None
        results: Any = glu.glu_backward(backend, gate, up, down.d_input, activation, [last.saves_input, True, True])
        last_gradients = down.parameter_gradients(results[0], needs[cut:])
        grads = results[1:] if len(first.order) == 2 else [torch.cat(results[1:], -1)]
        # They hold two of the wide tensors.
        del down, results
        gate_up = Backward(first, rest[: ctx.saved_cut], grads, input_needs)
        return gate_up.d_input, None, *gate_up.parameter_gradients(input, needs[:cut]), *last_gradients


def _halves(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    return projected if len(projected) == 2 else projected[0].chunk(2, -1)
