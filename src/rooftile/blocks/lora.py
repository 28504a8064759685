"""A gated MLP with low-rank adapters, under one backward. The activation's result is recomputed, not saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.checkpointing import chunks
from rooftile.checkpointing.replay import Replay
from rooftile.matmul import dense
from rooftile.ops import dispatch
from rooftile.ops.glu import op as glu
from rooftile.ops.glu.launches import Activation
from rooftile.ops.lora.group import Backward, Group, Projection, draw_mask, flatten, forward, without_outputs
from rooftile.ops.lora.op import project
from rooftile.runtime import library
from rooftile.runtime.backends import Backend


def gated_mlp(input: Tensor, layers: Sequence[Projection], op: glu.Name) -> Tensor:
    """`layers` are the gate and up projections, or one that packs them, and then the down projection."""
    return _run(library.autocast(input).contiguous(), layers, op, None)


def gated_mlp_in_chunks(
    replay: Replay, input: Tensor, layers: Sequence[Projection], op: glu.Name, inner: int, outputs: int
) -> Tensor:
    """`inner` and `outputs` are the down projection's sizes, which a quantised weight does not show."""

    def run(rows: Any, layers: Any, needs_output: bool) -> Tensor:
        masked = [layer._replace(kept=kept) for layer, kept in zip(layers, rows[1:], strict=True)]
        return _run(rows[0], masked, op, None if needs_output else outputs)

    x = dense.as_rows(library.autocast(input).contiguous())
    # Drawn whole, the masks are those of a run with no chunks.
    masks = [
        draw_mask(x, (len(x), adapter.a.shape[1]), adapter.dropout) if adapter and adapter.dropout else None
        for _, _, adapter, *_ in layers
    ]
    output = chunks.over_tokens(replay, chunks.Mlp(run, inner, outputs, x.dtype), (x, *masks), tuple(layers))
    return output.view(*input.shape[:-1], outputs)


def _run(input: Tensor, layers: Sequence[Projection], op: glu.Name, unset: int | None) -> Tensor:
    (*gate_up, down), backend = layers, dispatch.select(op, input)
    if backend == "torch":
        return project(getattr(glu, op)(*_halves(project(input, gate_up))), [down])[0]
    (first, first_tensors), (last, last_tensors) = flatten(gate_up, input), flatten([down], input)
    block = _Block(first, len(first_tensors), last, glu.ACTIVATIONS[op], backend, unset)
    output: Tensor = _GatedMLP.apply(input, block, *first_tensors, *last_tensors)
    return output


class _Block(NamedTuple):
    first: Group
    #: How many of the tensors are the first group's.
    cut: int
    last: Group
    activation: Activation
    backend: Backend
    #: The output's width, if only backward is wanted. The output's values are then left unset.
    unset: int | None


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, block: _Block, *tensors: Any) -> Tensor:
        first, cut, last, activation, backend, unset = block
        projected, first_saved = forward(first, input, tensors[:cut])
        gate, up = _halves(projected)
        product = glu.glu_forward(backend, gate, up, activation)
        if unset is None:
            (output,), last_saved = forward(last, product, tensors[cut:])
        else:
            output, last_saved = input.new_empty(len(input), unset), without_outputs(last, product, tensors[cut:])
        ctx.save_for_backward(input if first.saves_input else None, gate, up, *first_saved, *last_saved)
        ctx.block, ctx.saved_cut = block, len(first_saved)
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (first, cut, last, activation, backend, _), (input, gate, up, *rest) = ctx.block, saved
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
