"""`moe`. It saves the input, the first projection's result and the routing, and recomputes the activation."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.checkpointing import chunks, replay
from rooftile.ops import dispatch
from rooftile.ops.fp8.op import checked_format
from rooftile.ops.moe import activation as activations
from rooftile.ops.moe import operators, stack
from rooftile.ops.moe.activation import ExpertActivation, Gating
from rooftile.ops.moe.operands import Activated, Product, SortedRows
from rooftile.ops.moe.packed import PackedStack
from rooftile.ops.moe.stack import Groups, Lora, Stack
from rooftile.runtime import checks, layout, library
from rooftile.runtime.backends import Backend


def moe(
    input: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | ExpertActivation = "swiglu",
    interleaved: bool = False,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
    fp8: bool = False,
) -> Tensor:
    """Return each token's weighted sum of its experts' MLPs. Autocast acts as on `F.linear`.

    Args:
        input: (..., hidden).
        expert_ids, expert_weights: (..., chosen). An id past the last expert is skipped. A negative one is an error.
        gate_up_weight: (experts, 2 * inner, hidden), or (experts, inner, hidden) if the activation is not gated.
        down_weight: (experts, hidden, inner).
        activation: "swiglu", "geglu" or an `ExpertActivation`.
        interleaved: The gate has the even outputs of `gate_up_weight`, and not the first half.
        gate_up_lora, down_lora: `(a, b, scale)`, where a is (experts, rank, inputs) and b is (experts, outputs, rank).
        fp8: Run the matmuls with the weights in FP8, with a scale for each row. The weights' gradients do not use FP8.
    """
    checks.tensor("input", input, min_dims=1)
    checks.tensor("expert_ids", expert_ids, checks.INTEGERS, min_dims=1, device=input.device)
    if expert_ids.shape[:-1] != input.shape[:-1] or expert_ids.numel() > stack.MAX_ROWS:
        wanted = f"the input's leading shape {tuple(input.shape[:-1])} and at most {stack.MAX_ROWS} elements"
        raise ValueError(f"expert_ids must have {wanted}, got {tuple(expert_ids.shape)}")
    checks.tensor("expert_weights", expert_weights, shape=expert_ids.shape, device=input.device)
    gating = activations.checked(activation, interleaved)
    up = stack.checked("gate_up_", input, gate_up_weight, gate_up_bias, gate_up_lora)
    down = stack.checked("down_", input, down_weight, down_bias, down_lora)
    (experts, _, inner), hidden = down_weight.shape, input.shape[-1]
    checks.tensor("down_weight", down_weight, shape=(experts, hidden, inner))
    checks.tensor("gate_up_weight", gate_up_weight, shape=(experts, gating.parts * inner, hidden))
    checks.one_of("fp8", fp8, (False, True))
    if fp8:
        checked_format(input.device, None)

    x, ids, scales = map(layout.matrix, (library.autocast(input), expert_ids.long(), expert_weights))
    rows = x, ids.contiguous(), scales.contiguous()
    if (current := replay.current()) is None:
        result = _run(gating, fp8, rows, (up, down), True)
    else:
        mlp = chunks.ChunkedMlp(partial(_run, gating, fp8), _widest(ids, gate_up_weight), hidden, x.dtype)
        result = chunks.over_tokens(current, mlp, rows, (up, down))
    return result if input.dim() == 2 else result.view(input.shape)


def rows_at_once(expert_ids: Tensor, gate_up_weight: Tensor) -> int:
    """Count the token-expert pairs in one pass over the weights. A checkpointed layer makes a pass per token chunk."""
    tokens = expert_ids.shape[:-1].numel()
    if (current := replay.current()) is not None:
        tokens = min(tokens, chunks.tokens_in_a_chunk(current, tokens, _widest(expert_ids, gate_up_weight)))
    return tokens * expert_ids.shape[-1]


def _widest(expert_ids: Tensor, gate_up_weight: Tensor) -> int:
    return expert_ids.shape[-1] * max(gate_up_weight.shape[1:])


def _run(
    gating: Gating, fp8: bool, rows: tuple[Tensor, ...], stacks: tuple[Stack, Stack], needs_output: bool
) -> Tensor:
    (x, ids, scales), (up, down) = rows, stacks
    trains = any(library.needs_gradients(x, scales, *up, *down))
    call = _MoeCall(dispatch.select("moe", x, scales), gating, fp8, trains, needs_output)
    result: Tensor = _Moe.apply(call, ids, scales, x, *up, *down)
    return result


class _MoeCall(NamedTuple):
    backend: Backend
    gating: Gating
    fp8: bool
    trains: bool
    needs_output: bool


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _MoeCall, ids: Tensor, scales: Tensor, x: Tensor, *stacks: Any) -> Tensor:
        up, down, experts = Stack(*stacks[:4]), Stack(*stacks[4:]), stacks[0].shape[0]
        starts, slots, tokens = operators.sort(ids, experts)
        groups = Groups(call.backend, starts, fp8="forward" if call.fp8 else "")
        first = stack.dequantized(groups.product(SortedRows(x, tokens), up))
        inner, before = operators.experts_activate(call.backend, starts, first, call.gating, call.trains)
        del first
        # A hook that offloads saved tensors would dequantise a 4-bit weight, so those are kept on `ctx` instead.
        ctx.call, ctx.packed = call, {i: x for i, x in enumerate(stacks) if isinstance(x, PackedStack)}
        plain = [None if i in ctx.packed else x for i, x in enumerate(stacks)]
        ctx.save_for_backward(ids, scales, x, before, starts, slots, tokens, *plain)
        if not call.needs_output:
            return torch.empty_like(x)
        by_slot = groups.multiply(groups.product(SortedRows(inner), down), slots)
        return operators.experts_combine(call.backend, by_slot, ids, scales, experts)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        ids, scales, x, before, starts, slots, tokens = saved[:7]
        stacks = [ctx.packed.get(i, tensor) for i, tensor in enumerate(saved[7:])]
        up, down = Stack(*stacks[:4]), Stack(*stacks[4:])
        groups = Groups(ctx.call.backend, starts, fp8="backward" if ctx.call.fp8 else "")
        needs, upstream = ctx.needs_input_grad, SortedRows(layout.matrix(grad), tokens)
        scales_need, x_needs, up_needs, down_needs = needs[2], needs[3], needs[4:8], needs[8:]

        if down_needs[0] and groups.gathers_for_weights():
            upstream = SortedRows(upstream.gathered())
        second = groups.product(upstream, down.transposed())
        wanted = [x_needs or any(up_needs), down_needs[0] or any(down_needs[2:]), scales_need]
        d_before, scaled, d_scales = operators.experts_differentiate(
            groups.backend, starts, groups.multiply(second), ctx.call.gating, Activated(before, scales, slots), wanted
        )
        if d_scales is not None and down.bias is not None:
            through_bias = groups.multiply(Product(upstream, down.bias[:, None]), slots, d_scales.dtype, zeroed=True)
            d_scales = d_scales + through_bias.view_as(ids)
        column = SortedRows(scales.to(x.dtype).view(ids.numel(), 1), slots) if down_needs[1] else None
        d_down = groups.gradients(down, None if scaled is None else SortedRows(scaled), second, down_needs, column)
        del scaled, second, upstream

        d_x: Tensor | None = None
        d_up: list[Tensor | None] = [None] * len(up)
        if d_before is not None:
            first = groups.product(SortedRows(d_before), up.transposed())
            if x_needs:
                by_slot = groups.multiply(first, slots)
                d_x = operators.experts_combine(groups.backend, by_slot, ids, None, up.weight.shape[0])
                del by_slot
            d_up = groups.gradients(up, SortedRows(x, tokens), first, up_needs)
        return None, None, None if d_scales is None else d_scales.to(scales.dtype), d_x, *d_up, *d_down
