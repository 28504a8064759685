"""The Triton back end: each norm's two kernels. `triton_rows` runs them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.ops.norm.triton_rows import Pass, leave_columns, load_vector, row_sum, two_row_sums
from rooftile.runtime.launch import wanted
from rooftile.tiles import triton as tiles

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32, None: tl.float32}


def rms_norm_forward(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, offset: float,
    rounding: torch.dtype | None, out: Tensor, summed: Tensor,
) -> None:  # fmt: skip
    args = _dense(weight), eps, offset, out, wanted(summed)
    Pass(input, residual).run(_rms_forward, 1, *args, ROUNDING=_DTYPES[rounding])


def rms_norm_backward(
    x: Tensor, weight: Tensor | None, grad: Tensor, d_sum: Tensor | None, eps: float, offset: float,
    rounding: torch.dtype | None, input_dtype: torch.dtype, residual_dtype: torch.dtype, needs: list[bool],
    d_input: Tensor, d_residual: Tensor, d_weight: Tensor,
) -> None:  # fmt: skip
    rows = Pass(x, grad, d_sum, backward=True)
    args = _dense(weight), eps, offset, wanted(d_input), wanted(d_residual), rows.per_column(d_weight)
    rows.run(_rms_backward, 2, *args, ROUNDING=_DTYPES[rounding])


def dyt_forward(input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    Pass(input, whole=False).run(_dyt_forward, 0, alpha, _dense(weight), _dense(bias), out)


def dyt_backward(
    input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor, needs: list[bool],
    d_input: Tensor, d_alpha: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    rows = Pass(input, grad, backward=True, whole=False)
    partials = rows.per_program(d_alpha), rows.per_column(d_weight), rows.per_column(d_bias)
    rows.run(_dyt_backward, 0, alpha, _dense(weight), wanted(d_input), *partials)


def poly_norm_forward(input: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> None:
    Pass(input).run(_poly_forward, 3, _dense(weight), bias, eps, out)


def poly_norm_backward(
    input: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor, eps: float, needs: list[bool],
    d_input: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    rows = Pass(input, grad, backward=True)
    args = _dense(weight), eps, wanted(d_input), rows.per_program(d_weight), rows.per_program(d_bias)
    rows.run(_poly_backward, 6, *args)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


@triton.jit
def _inverse_rms(squares: tl.tensor, width: tl.tensor, eps: tl.tensor, inside: tl.tensor) -> tl.tensor:
    # With eps 0, a row past the end would put inf * 0 into the partial sums.
    return tl.where(inside, tl.rsqrt(squares / width + eps), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _rms_forward(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor, rows: tl.tensor,
    width: tl.tensor, blocks: tl.tensor, weight: tl.tensor, eps: tl.tensor, offset: tl.tensor, out: tl.tensor,
    summed: tl.tensor, sums: tl.tensor, ROUNDING: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        block = tile % blocks
        row, cols, mask = tiles.place(tile // blocks, block, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        if residual is not None:
            v += tiles.load_tile(residual, residual_stride, row, cols, mask, VEC)
            v = v.to(summed.dtype.element_ty).to(tl.float32)
        squares = row_sum(v * v, sums, 0, row, rows, block, blocks, PHASE)
        if PHASE != "reduce":
            tiles.store_tile(summed, width, row, cols, mask, VEC, v)
            v *= _inverse_rms(squares, width, eps, row < rows)
            if weight is not None:
                v = v.to(ROUNDING).to(tl.float32) * (load_vector(weight, block, width, 1, BLOCK, VEC) + offset)
            tiles.store_tile(out, width, row, cols, mask, VEC, v)


@triton.jit(do_not_specialize=["rows", "groups"])
def _rms_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, d_sum: tl.tensor,
    d_sum_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, d_input: tl.tensor, d_residual: tl.tensor, d_weight: tl.tensor, groups: tl.tensor,
    sums: tl.tensor, ROUNDING: tl.constexpr, STAGES: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        w = 1.0 if weight is None else load_vector(weight, block, width, ROWS, BLOCK, VEC) + offset
        weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
        for step in tl.range(group, tiles.tile_count(rows, 1, ROWS), groups, num_stages=STAGES):
            row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            squares, along = two_row_sums(v * v, g * w * v, sums, 0, row, rows, block, blocks, PHASE)
            if PHASE != "reduce":
                r = _inverse_rms(squares, width, eps, row < rows)
                normed = v * r
                weight_sum += g * normed.to(ROUNDING).to(tl.float32)
                d = r * (g * w - normed * (along * r / width))
                if d_sum is not None:
                    d += tiles.load_tile(d_sum, d_sum_stride, row, cols, mask, VEC)
                tiles.store_tile(d_input, width, row, cols, mask, VEC, d)
                tiles.store_tile(d_residual, width, row, cols, mask, VEC, d)
        if PHASE != "reduce":
            leave_columns(d_weight, group, block, width, weight_sum)


@triton.jit(do_not_specialize=["rows"])
def _dyt_forward(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, alpha: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        y = tiles.tanh(tiles.load_tile(x, x_stride, row, cols, mask, VEC, None) * tl.load(alpha).to(tl.float32))
        y *= load_vector(weight, tile % blocks, width, 1, BLOCK, VEC, None)
        if bias is not None:
            y += load_vector(bias, tile % blocks, width, 1, BLOCK, VEC, None)
        tiles.store_tile(out, width, row, cols, mask, VEC, y)


@triton.jit(do_not_specialize=["rows", "groups"])
def _dyt_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, alpha: tl.tensor, weight: tl.tensor, d_input: tl.tensor, d_alpha: tl.tensor, d_weight: tl.tensor,
    d_bias: tl.tensor, groups: tl.tensor, STAGES: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    a = tl.load(alpha).to(tl.float32)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        w = load_vector(weight, block, width, ROWS, BLOCK, VEC)
        alpha_sum = tl.zeros([ROWS, BLOCK], tl.float32)
        weight_sum, bias_sum = alpha_sum, alpha_sum
        for step in tl.range(group, tiles.tile_count(rows, 1, ROWS), groups, num_stages=STAGES):
            row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            t, slope = tiles.tanh_and_slope(a * v)
            d = g * w * slope
            alpha_sum += d * v
            weight_sum += g * t
            bias_sum += g
            tiles.store_tile(d_input, width, row, cols, mask, VEC, d * a)
        if d_alpha is not None:
            tl.store(d_alpha + task, tl.sum(alpha_sum))
        leave_columns(d_weight, group, block, width, weight_sum)
        leave_columns(d_bias, group, block, width, bias_sum)


@triton.jit
def _inverse_rms_of_powers(
    v: tl.tensor, width: tl.tensor, eps: tl.tensor, sums: tl.tensor, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Of v cubed, v squared and v."""
    square, cube = v * v, v * v * v
    r3 = _inverse_rms(row_sum(cube * cube, sums, 0, row, rows, block, blocks, PHASE), width, eps, row < rows)
    r2 = _inverse_rms(row_sum(square * square, sums, 1, row, rows, block, blocks, PHASE), width, eps, row < rows)
    return r3, r2, _inverse_rms(row_sum(square, sums, 2, row, rows, block, blocks, PHASE), width, eps, row < rows)


@triton.jit
def _three(weight: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(weight).to(tl.float32), tl.load(weight + 1).to(tl.float32), tl.load(weight + 2).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _poly_forward(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, eps: tl.tensor, out: tl.tensor, sums: tl.tensor, PHASE: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    w3, w2, w1 = _three(weight)
    b = 0.0 if bias is None else tl.load(bias).to(tl.float32)
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        r3, r2, r1 = _inverse_rms_of_powers(v, width, eps, sums, row, rows, tile % blocks, blocks, PHASE)
        if PHASE != "reduce":
            tiles.store_tile(out, width, row, cols, mask, VEC, ((w3 * r3 * v + w2 * r2) * v + w1 * r1) * v + b)


@triton.jit(do_not_specialize=["rows", "groups"])
def _poly_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, weight: tl.tensor, eps: tl.tensor, d_input: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor,
    groups: tl.tensor, sums: tl.tensor, STAGES: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    w3, w2, w1 = _three(weight)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        bias_sum, sum3 = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, 1], tl.float32)
        sum2, sum1 = sum3, sum3
        for step in tl.range(group, tiles.tile_count(rows, 1, ROWS), groups, num_stages=STAGES):
            row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            r3, r2, r1 = _inverse_rms_of_powers(v, width, eps, sums, row, rows, block, blocks, PHASE)
            # Each row's share of the three weights' gradients.
            s3 = r3 * row_sum(g * (v * v * v), sums, 3, row, rows, block, blocks, PHASE)
            s2 = r2 * row_sum(g * (v * v), sums, 4, row, rows, block, blocks, PHASE)
            s1 = r1 * row_sum(g * v, sums, 5, row, rows, block, blocks, PHASE)
            if PHASE != "reduce":
                d = (3 * w3 * r3) * (v * v) * (g - (v * v * v) * (r3 * s3 / width))
                d += (2 * w2 * r2) * v * (g - (v * v) * (r2 * s2 / width))
                d += (w1 * r1) * (g - v * (r1 * s1 / width))
                tiles.store_tile(d_input, width, row, cols, mask, VEC, d)
                sum3, sum2, sum1, bias_sum = sum3 + s3, sum2 + s2, sum1 + s1, bias_sum + g
        if PHASE != "reduce":
            if d_weight is not None:
                # Every block of a row sees the whole row's share, so only the first counts it.
                tl.store(d_weight + 3 * task, tl.where(block == 0, tl.sum(sum3), 0.0))
                tl.store(d_weight + 3 * task + 1, tl.where(block == 0, tl.sum(sum2), 0.0))
                tl.store(d_weight + 3 * task + 2, tl.where(block == 0, tl.sum(sum1), 0.0))
            if d_bias is not None:
                tl.store(d_bias + task, tl.sum(bias_sum))
