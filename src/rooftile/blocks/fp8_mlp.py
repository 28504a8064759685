"""A gated MLP in FP8, under one backward. Its activation and that one's gradients never exist in 16 bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.checkpointing import chunks, replay
from rooftile.matmul import dense, scaled
from rooftile.matmul.linear import Linear
from rooftile.matmul.recipe import Operand, saved_operands
from rooftile.ops.fp8.gated import Gating, quantize_gated, quantize_gated_backward
from rooftile.ops.fp8.linear import refuse_second_order
from rooftile.ops.fp8.scaling import Scaling
from rooftile.ops.glu.op import Name
from rooftile.runtime import library


class Weights(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor
    down_bias: Tensor | None = None


def serves(weights: Weights, recipe: Scaling) -> bool:
    if recipe.backend == "torch" or recipe.by_row or recipe.dense_weight_gradient:
        return False
    inner = weights.down.shape[1]
    return weights.gate.shape == weights.up.shape and len(weights.gate) == inner and inner % scaled.MULTIPLE == 0


def fp8_mlp(input: Tensor, weights: Weights, op: Name, recipe: Scaling) -> Tensor:
    def run(rows: Any, weights: Weights, needs_output: bool) -> Tensor:
        return _run(rows[0], weights, op, recipe, needs_output)

    if (current := replay.current()) is None:
        output = _run(dense.as_rows(input), weights, op, recipe, True)
    else:
        mlp = chunks.Mlp(run, len(weights.gate), len(weights.down), library.autocast_dtype(input))
        output = chunks.over_tokens(current, mlp, (dense.as_rows(input),), weights)
    return output.view(*input.shape[:-1], len(weights.down))


def _run(input: Tensor, weights: Weights, op: Name, recipe: Scaling, needs_output: bool) -> Tensor:
    dtype, (d_input, d_gate, d_up, *d_down) = library.autocast_dtype(input), library.gradient_dtypes(input, *weights)
    gate, up = [Linear(recipe, input.shape[-1], d_input, d_weight, None) for d_weight in (d_gate, d_up)]
    down = Linear(recipe, weights.down.shape[1], dtype, *d_down)
    gating = Gating(op == "geglu", recipe.cast, recipe.gradient_cast)
    output: Tensor = _MLP.apply(input, *weights, _Block(gate, up, down, recipe, gating, dtype, needs_output))
    return output


class _Block(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    recipe: Scaling
    gating: Gating
    dtype: torch.dtype
    needs_output: bool


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, bias: Tensor | None, block: _Block
    ) -> Tensor:
        tokens, trains = input.shape[0], block.gate.weight_dtype is not None or block.up.weight_dtype is not None
        x, x_t = block.recipe.operands(input, True, trains)
        gate, gate_t = block.gate.forward(x, w_gate, None, tokens, block.dtype)
        up, up_t = block.up.forward(x, w_up, None, tokens, block.dtype)
        product = quantize_gated(block.recipe.backend, gate, up, block.gating)
        if block.needs_output:
            operand = Operand(product.data, product.scale_inv)
            output, down_t = block.down.forward(operand, w_down, bias, tokens, block.dtype)
        else:
            output, down_t = gate.new_empty(tokens, len(w_down)), block.down.transposed(w_down)
        ctx.save_for_backward(gate, up, product.amax, *x_t, *gate_t, *up_t, *down_t)
        ctx.block = block
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> library.Gradients:
        refuse_second_order()
        block, (gate, up, amax, *rest), (tokens, outputs) = ctx.block, ctx.saved_tensors, grad.shape
        x_t, gate_t, up_t, down_t = saved_operands(rest)
        g, g_t = block.down.upstream(grad)
        d_product = block.down.input_gradient(g, down_t, tokens)
        needs = [False, block.down.weight_dtype is not None]
        needs += [dtype is not None for layer in block[:2] for dtype in (layer.input_dtype, layer.weight_dtype)]
        product, *halves = quantize_gated_backward(block.recipe.backend, gate, up, d_product, amax, block.gating, needs)
        d_down = block.down.weight_gradient(g_t, Operand(product.transposed, product.scale_inv), outputs)
        del d_product, product
        d_input, d_weights = None, []
        for layer, w_t, half in zip(block[:2], (gate_t, up_t), halves, strict=True):
            share = layer.input_gradient(Operand(half.data, half.scale_inv), w_t, tokens)
            d_input = share if d_input is None else d_input.add_(share)
            d_weights.append(layer.weight_gradient(Operand(half.transposed, half.scale_inv), x_t, gate.shape[1]))
        return d_input, *d_weights, d_down, block.down.bias_gradient(grad), None
