"""The Triton kernels. They extend the RMS norm's with mean subtraction, a bias or a gate."""

import triton
import triton.language as tl

from rooftile.ops.norm import triton as norm
from rooftile.tiles import triton as tiles

_sum_partials = norm._sum_partials


@triton.jit
def _centred(
    v: tl.tensor, mask: tl.tensor, means: tl.tensor, row: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Subtract each row's mean. A variance computed from the sums of v and v ** 2 instead would lose precision."""
    if means is None:
        mean = tl.sum(v, 1)[:, None] / width
    else:
        mean = tl.load(means + row, mask=row < rows)
    return tl.where(mask, v - mean, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _layer_forward(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor, gate: tl.tensor,
    gate_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    means: tl.tensor, eps: tl.tensor, offset: tl.tensor, out: tl.tensor, summed: tl.tensor, sums: tl.tensor,
    CENTRED: tl.constexpr, ROUNDING: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr, LIVE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    width = tiles.bounded(width, LIVE)
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        block = tile % blocks
        row, cols, mask = tiles.place(tile // blocks, block, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        if gate is not None:
            # Load the gate early, so that it arrives while the row is being summed.
            z = tiles.load_tile(gate, gate_stride, row, cols, mask, VEC, None)
        if residual is not None:
            v += tiles.load_tile(residual, residual_stride, row, cols, mask, VEC)
            v = v.to(summed.dtype.element_ty).to(tl.float32)
            if PHASE != "reduce":
                tiles.store_tile(summed, width, row, cols, mask, VEC, v)
        if CENTRED:
            v = _centred(v, mask, means, row, rows, width)
        squares = norm._row_sum(v * v, sums, 0, row, rows, block, blocks, PHASE)
        if PHASE != "reduce":
            v *= norm._inverse_rms(squares, width, eps, row < rows)
            if weight is not None:
                v = v.to(ROUNDING).to(tl.float32) * (norm._load_vector(weight, block, width, 1, BLOCK, VEC) + offset)
            if bias is not None:
                v += norm._load_vector(bias, block, width, 1, BLOCK, VEC)
            if gate is not None:
                v *= z * tiles.sigmoid_gate(z, False)[0]
            tiles.store_tile(out, width, row, cols, mask, VEC, v)


@triton.jit(do_not_specialize=["rows", "groups"])
def _layer_backward(
    x: tl.tensor, x_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor,
    d_sum: tl.tensor, d_sum_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor,
    means: tl.tensor, eps: tl.tensor, offset: tl.tensor, d_input: tl.tensor, d_residual: tl.tensor, d_gate: tl.tensor,
    d_weight: tl.tensor, d_bias: tl.tensor, groups: tl.tensor, sums: tl.tensor, CENTRED: tl.constexpr,
    ROUNDING: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr,
    LIVE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the norm's gradients. A norm may have a bias or a gate, but not both."""
    width = tiles.bounded(width, LIVE)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        w = 1.0
        if weight is not None:
            w = norm._load_vector(weight, block, width, ROWS if WARPS else 1, BLOCK, VEC) + offset
        weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
        bias_sum = weight_sum
        for step in tl.range(group, tiles.tile_count(rows, 1, ROWS), groups, num_stages=STAGES):
            row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            if gate is not None:
                z = tiles.load_tile(gate, gate_stride, row, cols, mask, VEC)
                sigmoid, slope = tiles.sigmoid_gate(z, False)
                through_gate, g = g * slope * w, g * z * sigmoid
            scaled = g * w
            if CENTRED and PHASE == "whole":
                total, level = norm._two_row_sums(v, scaled, sums, 0, row, rows, block, blocks, PHASE, WARPS)
                v, scaled = tl.where(mask, v - total / width, 0.0), scaled - level / width
            elif CENTRED:
                v = _centred(v, mask, means, row, rows, width)
                scaled -= norm._row_sum(scaled, sums, 2, row, rows, block, blocks, PHASE) / width
            squares, along = norm._two_row_sums(v * v, g * w * v, sums, 0, row, rows, block, blocks, PHASE, WARPS)
            if PHASE != "reduce":
                r = norm._inverse_rms(squares, width, eps, row < rows)
                normed = v * r
                rounded = normed.to(ROUNDING).to(tl.float32)
                weight_sum += g * rounded
                bias_sum += g
                d = r * (scaled - normed * (along * r / width))
                if d_sum is not None:
                    d += tiles.load_tile(d_sum, d_sum_stride, row, cols, mask, VEC)
                tiles.store_tile(d_input, width, row, cols, mask, VEC, d)
                tiles.store_tile(d_residual, width, row, cols, mask, VEC, d)
                if gate is not None:
                    tiles.store_tile(d_gate, width, row, cols, mask, VEC, through_gate * rounded)
        if PHASE != "reduce":
            norm._leave_columns(d_weight, group, block, width, weight_sum)
            norm._leave_columns(d_bias, group, block, width, bias_sum)
