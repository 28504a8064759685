"""The gated MLP. One backward handles any weight format, adapter and FP8 recipe, whole or over chunks of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.checkpointing import chunks, replay
from rooftile.matmul import dense, scaled
from rooftile.matmul.recipe import Operand
from rooftile.ops import dispatch
from rooftile.ops.fp8.gated import GatedCast, quantize_gated, quantize_gated_backward
from rooftile.ops.glu import op as glu
from rooftile.ops.glu.launches import Activation
from rooftile.ops.linear import group
from rooftile.ops.linear.op import Linear, as_one_group, prepared, project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora import fused
from rooftile.runtime import library
from rooftile.runtime.backends import Backend


class Mlp(NamedTuple):
    #: The gate and up projections, or one that combines them, followed by the down projection.
    layers: tuple[Linear, ...]
    op: glu.Name
    #: Whether the activation's result is saved for a down projection that trains. Otherwise backward recomputes it.
    keeps_product: bool = True


def run_mlp(mlp: Mlp, input: Tensor) -> Tensor:
    current, projections = replay.current(), [x for x in mlp.layers if isinstance(x, Projection)]
    if current is None or len(projections) < len(mlp.layers):
        return _run(mlp, input, True)

    def run_chunk(rows: Any, layers: Any, needs_output: bool) -> Tensor:
        masked = tuple(layer._replace(kept=kept) for layer, kept in zip(layers, rows[1:], strict=True))
        return _run(Mlp(masked, mlp.op, False), rows[0], needs_output)

    rows, down = dense.as_rows(prepared(input, projections[:-1])), projections[-1]
    # The dropout masks are drawn for all tokens at once, so that they equal those of a run without chunks.
    masks = [
        group.draw_mask(rows, (len(rows), x.inputs), x.adapter.dropout) if x.adapter and x.adapter.dropout else None
        for x in projections
    ]
    function = chunks.ChunkedMlp(run_chunk, down.inputs, down.outputs, library.autocast_dtype(rows))
    return chunks.over_tokens(current, function, (rows, *masks), mlp.layers).view(*input.shape[:-1], down.outputs)


def _run(mlp: Mlp, input: Tensor, needs_output: bool) -> Tensor:
    """Run the MLP. If `needs_output` is false, only backward matters, and the output's values may be left unset."""
    (*first, down), backend = mlp.layers, dispatch.select(mlp.op, input)
    gate_up = as_one_group(first)
    if backend == "torch" or gate_up is None or not isinstance(down, Projection):
        gate, up = _halves(project(input, first))
        dtype = torch.promote_types(gate.dtype, up.dtype)
        return project(getattr(glu, mlp.op)(gate.to(dtype), up.to(dtype)), [down])[0]
    input = prepared(input, gate_up)
    (how, tensors), (last, last_tensors) = group.flatten(gate_up, input), group.flatten([down], input)
    gating = _straight_to_fp8(gate_up, down, mlp.op)
    keeps = mlp.keeps_product and last.weights_train and down.adapter is None and gating is None
    last = last._replace(input_dtype=last.dtype, input_trains=torch.is_grad_enabled())
    block = _Block(how, len(tensors), last, glu.ACTIVATIONS[mlp.op], backend, gating, keeps, needs_output, down.outputs)
    output: Tensor = _GatedMlp.apply(input, block, *tensors, *last_tensors)
    return output


def _straight_to_fp8(gate_up: list[Projection], down: Projection, op: glu.Name) -> GatedCast | None:
    """Return the options for casting the activation and its gradients straight to FP8, or None if they need 16 bits."""
    recipe = down.recipe
    if recipe is None or recipe != gate_up[0].recipe or recipe.by_row or recipe.dense_weight_gradient:
        return None
    # Adapters, and the gradients of biases, would read the 16-bit values.
    bare = down.adapter is None and all(x.adapter is None and x.bias is None for x in gate_up)
    fits = len(gate_up) == 2 and down.inputs % scaled.MULTIPLE == 0 and recipe.backend != "torch"
    return GatedCast(op == "geglu", recipe.cast, recipe.gradient_cast) if bare and fits else None


class _Block(NamedTuple):
    first: group.Group
    #: How many of the Function's tensors belong to the gate and up projections.
    cut: int
    last: group.Group
    activation: Activation
    backend: Backend
    gating: GatedCast | None
    keeps_product: bool
    needs_output: bool
    outputs: int


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, block: _Block, *tensors: Any) -> Tensor:
        first, biases = tensors[: block.cut], tensors[2:4]
        in_order = block.first.order == [0, 1] and biases[0] is None and biases[1] is None
        activation = block.activation if in_order and block.needs_output else None
        projected, first_saved = group.forward(
            block.first, input, first, activation=activation, keeps_outputs=block.last.input_trains
        )
        (gate, up), amax, cast = _halves(projected[:2]), None, None
        if projected[2:]:
            product = projected[2]
        elif block.gating is not None and block.last.recipe is not None:
            found = quantize_gated(block.last.recipe.backend, dense.as_rows(gate), dense.as_rows(up), block.gating)
            product, amax, cast = gate, found.amax, (Operand(found.data, found.scale_inv), Operand(None))
        elif block.needs_output or block.last.scales:
            product = glu.glu_forward(block.backend, gate, up, block.activation)
        else:
            product = gate
        outputs, last_saved = group.forward(
            block.last, product, tensors[block.cut :], block.keeps_product, block.needs_output, cast
        )
        ctx.save_for_backward(gate, up, amax, *first_saved, *last_saved)
        ctx.block, ctx.saved_cut = block, 3 + len(first_saved)
        return outputs[0] if block.needs_output else gate.new_empty(*gate.shape[:-1], block.outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> library.Gradients:
        group.refuse_second_order(ctx.block.first, ctx.block.last)
        return _backward(ctx, grad)


@library.first_order
def _backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
    block, (gate, up, amax), (input_needs, _, *needs) = ctx.block, saved[:3], ctx.needs_input_grad
    needs_product = (block.last.weights_train or block.last.adapters_train) and not block.keeps_product
    gated = fused.Gated(gate, up, block.activation, needs_product)
    down = group.Backward(block.last, saved[ctx.saved_cut :], [grad], True, gated=gated)
    casts: list[group.Cast] = []
    results: Any = down.through_gate
    if block.gating is None:
        if down.d_input is not None:
            wanted = [needs_product, True, True]
            results = glu.glu_backward(block.backend, gate, up, down.d_input, block.activation, wanted)
        last_gradients = down.parameter_gradients(needs[block.cut :], results[0])
        grads = results[1:] if len(block.first.order) == 2 else [torch.cat(results[1:], -1)]
    else:
        assert down.d_input is not None
        wanted = [False, needs_product, input_needs, needs[0], input_needs, needs[1]]
        rows = dense.as_rows(gate), dense.as_rows(up), dense.as_rows(down.d_input)
        results = quantize_gated_backward(block.last.recipe.backend, *rows, amax, block.gating, wanted)
        product = Operand(results[0].transposed, results[0].scale_inv)
        last_gradients, grads = down.parameter_gradients(needs[block.cut :], None, product), [gate, up]
        casts = [(Operand(x.data, x.scale_inv), Operand(x.transposed, x.scale_inv)) for x in results[1:]]
        del rows, product
    # `down` and `results` each hold a large tensor that is no longer needed.
    del down, results, gated
    gate_up = group.Backward(block.first, saved[3 : ctx.saved_cut], grads, input_needs, casts)
    return gate_up.d_input, None, *gate_up.parameter_gradients(needs[: block.cut]), *last_gradients


def _halves(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    return projected if len(projected) == 2 else projected[0].chunk(2, -1)
