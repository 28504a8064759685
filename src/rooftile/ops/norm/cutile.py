"""The cuTile kernels."""

from collections.abc import Callable
from typing import Any

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles


def _split(task: Tile, blocks: int, PHASE: str) -> tuple[Tile, Tile]:
    """Return a task's step (in backward, its group) and its block of columns."""
    return (task, 0) if PHASE == "whole" else tiles.divide(task, blocks)


def _row_sum(values: Tile, sums: Array, which: int, row: Tile, rows: int, block: Tile, blocks: int, PHASE: str) -> Tile:
    """Return each row's sum of `values`, which is the kernel's sum number `which`.

    The "reduce" phase stores and returns only this block's part, and the "apply" phase loads the total.
    """
    slot = which * rows + row
    if PHASE == "apply":
        return tiles.load(sums, slot, row < rows)
    total = ct.sum(values, 1, keepdims=True)
    if PHASE == "reduce":
        tiles.store(sums, slot * blocks + block, total, row < rows)
    return total


def _vector(vector: Array, block: Tile, width: int, ROWS: int, BLOCK: int, VEC: int) -> Tile:
    """Load a parameter, repeated in `ROWS` rows. Before a loop, a single row would force its layout on the tiles."""
    return tiles.place(0, block, ROWS, width, ROWS, BLOCK, VEC).load(vector, ct.astype(0, ct.int64))


def _leave_columns(partials: Array, group: Tile, block: Tile, width: int, tile: Tile, VEC: int) -> None:
    at = tiles.place(group, block, group + 1, width, 1, tile.shape[1], VEC)
    at.store(partials, width, ct.sum(tile, 0, keepdims=True))


def _descend(
    x: Array, x_stride: int, grad: Array, grad_stride: int, group: Tile, groups: int, block: Tile, rows: int,
    width: int, state: Any, visit: Callable[..., Any], STAGES: int, VEC: int, ROWS: int, BLOCK: int,
) -> Any:
    """Run `state = visit(state, place, x, grad)` on each of a group's tiles. If `STAGES` > 1, prefetch the next."""

    def fetch(step: Tile) -> tuple[Tile, Tile]:
        at = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        return tiles.read(x, at.at(x_stride), at.mask), tiles.read(grad, at.at(grad_stride), at.mask)

    ahead = fetch(group)
    for step in range(group, ct.cdiv(rows, ROWS), groups):
        if STAGES > 1:
            (v, g), ahead = ahead, fetch(step + groups)
        else:
            v, g = fetch(step)
        state = visit(state, tiles.place(step, block, rows, width, ROWS, BLOCK, VEC), tiles.wide(v), tiles.wide(g))
    return state


def _inverse_rms(squares: Tile, width: int, eps: float, inside: Tile) -> Tile:
    # With eps 0, a row past the end would put inf * 0 into the partial sums.
    return ct.where(inside, ct.rsqrt(squares * tiles.inverse(tiles.wide(width)) + eps), 0.0)


@Kernel
def _rms_forward(
    x: Array, x_stride: int, residual: Array, residual_stride: int, rows: int, width: int, blocks: int, weight: Array,
    eps: float, offset: float, out: Array, summed: Array, sums: Array, ROUNDING: Any, PHASE: str, VEC: int, ROWS: int,
    BLOCK: int,
) -> None:
    def work(tile: Tile) -> None:
        step, block = _split(tile, blocks, PHASE)
        at = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        v = at.load(x, x_stride)
        if residual is not None:
            v = tiles.rounded(v + at.load(residual, residual_stride), summed.dtype)
        squares = _row_sum(v * v, sums, 0, at.row, rows, block, blocks, PHASE)
        if PHASE != "reduce":
            at.store(summed, width, v)
            v *= _inverse_rms(squares, width, eps, at.row < rows)
            if weight is not None:
                v = tiles.rounded(v, ROUNDING) * (_vector(weight, block, width, 1, BLOCK, VEC) + offset)
            at.store(out, width, v)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)


@Kernel
def _rms_backward(
    x: Array, x_stride: int, grad: Array, grad_stride: int, d_sum: Array, d_sum_stride: int, rows: int, width: int,
    blocks: int, weight: Array, eps: float, offset: float, d_input: Array, d_residual: Array, d_weight: Array,
    groups: int, sums: Array, ROUNDING: Any, STAGES: int, WARPS: bool, PHASE: str, VEC: int, ROWS: int, BLOCK: int,
) -> None:
    def work(task: Tile) -> None:
        group, block = _split(task, blocks, PHASE)
        w = 1.0 if weight is None else _vector(weight, block, width, ROWS, BLOCK, VEC) + offset

        def visit(weight_sum: Tile, at: tiles.Place, v: Tile, g: Tile) -> Tile:
            later = None if d_sum is None else tiles.read(d_sum, at.at(d_sum_stride), at.mask)
            squares = _row_sum(v * v, sums, 0, at.row, rows, block, blocks, PHASE)
            along = _row_sum(g * w * v, sums, 1, at.row, rows, block, blocks, PHASE)
            if PHASE != "reduce":
                r = _inverse_rms(squares, width, eps, at.row < rows)
                normed = v * r
                weight_sum += g * tiles.rounded(normed, ROUNDING)
                d = r * (g * w - normed * (along * r * tiles.inverse(tiles.wide(width))))
                if d_sum is not None:
                    d += tiles.wide(later)
                at.store(d_input, width, d)
                at.store(d_residual, width, d)
            return weight_sum

        zeros = ct.zeros((ROWS, BLOCK), ct.float32)
        weight_sum = _descend(
            x, x_stride, grad, grad_stride, group, groups, block, rows, width, zeros, visit, STAGES, VEC, ROWS, BLOCK
        )
        if PHASE != "reduce":
            _leave_columns(d_weight, group, block, width, weight_sum, VEC)

    tiles.for_each(groups * blocks, work)


@Kernel
def _dyt_forward(
    x: Array, x_stride: int, rows: int, width: int, blocks: int, alpha: Array, weight: Array, bias: Array, out: Array,
    VEC: int, ROWS: int, BLOCK: int,
) -> None:
    def work(tile: Tile) -> None:
        step, block = tiles.divide(tile, blocks)
        at = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        y = tiles.tanh_and_slope(at.load(x, x_stride) * tiles.load(alpha, 0))[0]
        y *= _vector(weight, block, width, 1, BLOCK, VEC)
        if bias is not None:
            y += _vector(bias, block, width, 1, BLOCK, VEC)
        at.store(out, width, y)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)


@Kernel
def _dyt_backward(
    x: Array, x_stride: int, grad: Array, grad_stride: int, rows: int, width: int, blocks: int, alpha: Array,
    weight: Array, d_input: Array, d_alpha: Array, d_weight: Array, d_bias: Array, groups: int, STAGES: int,
    WARPS: bool, VEC: int, ROWS: int, BLOCK: int,
) -> None:
    def work(task: Tile) -> None:
        (group, block), a = tiles.divide(task, blocks), tiles.load(alpha, 0)
        w, zeros = _vector(weight, block, width, ROWS, BLOCK, VEC), ct.zeros((ROWS, BLOCK), ct.float32)

        def visit(sums: tuple[Tile, ...], at: tiles.Place, v: Tile, g: Tile) -> tuple[Tile, ...]:
            t, slope = tiles.tanh_and_slope(a * v)
            d = g * w * slope
            at.store(d_input, width, d * a)
            return sums[0] + d * v, sums[1] + g * t, sums[2] + g

        alpha_sum, weight_sum, bias_sum = _descend(
            x,
            x_stride,
            grad,
            grad_stride,
            group,
            groups,
            block,
            rows,
            width,
            (zeros, zeros, zeros),
            visit,
            STAGES,
            VEC,
            ROWS,
            BLOCK,
        )
        tiles.store(d_alpha, task, ct.sum(alpha_sum))
        _leave_columns(d_weight, group, block, width, weight_sum, VEC)
        _leave_columns(d_bias, group, block, width, bias_sum, VEC)

    tiles.for_each(groups * blocks, work)


def _inverse_rms_of_powers(
    v: Tile, width: int, eps: float, sums: Array, row: Tile, rows: int, block: Tile, blocks: int, PHASE: str
) -> tuple[Tile, Tile, Tile]:
    """Return the inverse RMS of v ** 3, of v ** 2 and of v."""

    def of(power: Tile, which: int) -> Tile:
        squares = _row_sum(power * power, sums, which, row, rows, block, blocks, PHASE)
        return _inverse_rms(squares, width, eps, row < rows)

    return of(v * v * v, 0), of(v * v, 1), of(v, 2)


@Kernel
def _poly_forward(
    x: Array, x_stride: int, rows: int, width: int, blocks: int, weight: Array, bias: Array, eps: float, out: Array,
    sums: Array, PHASE: str, VEC: int, ROWS: int, BLOCK: int,
) -> None:
    w3, w2, w1 = tiles.load(weight, 0), tiles.load(weight, 1), tiles.load(weight, 2)
    b = 0.0 if bias is None else tiles.load(bias, 0)

    def work(tile: Tile) -> None:
        step, block = _split(tile, blocks, PHASE)
        at = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        v = at.load(x, x_stride)
        r3, r2, r1 = _inverse_rms_of_powers(v, width, eps, sums, at.row, rows, block, blocks, PHASE)
        if PHASE != "reduce":
            at.store(out, width, ((w3 * r3 * v + w2 * r2) * v + w1 * r1) * v + b)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)


@Kernel
def _poly_backward(
    x: Array, x_stride: int, grad: Array, grad_stride: int, rows: int, width: int, blocks: int, weight: Array,
    eps: float, d_input: Array, d_weight: Array, d_bias: Array, groups: int, sums: Array, STAGES: int, PHASE: str,
    VEC: int, ROWS: int, BLOCK: int,
) -> None:
    w3, w2, w1 = tiles.load(weight, 0), tiles.load(weight, 1), tiles.load(weight, 2)
    share = tiles.inverse(tiles.wide(width))

    def work(task: Tile) -> None:
        group, block = _split(task, blocks, PHASE)

        def visit(totals: tuple[Tile, ...], at: tiles.Place, v: Tile, g: Tile) -> tuple[Tile, ...]:
            r3, r2, r1 = _inverse_rms_of_powers(v, width, eps, sums, at.row, rows, block, blocks, PHASE)
            # Each row's share of the three weights' gradients.
            s3 = r3 * _row_sum(g * (v * v * v), sums, 3, at.row, rows, block, blocks, PHASE)
            s2 = r2 * _row_sum(g * (v * v), sums, 4, at.row, rows, block, blocks, PHASE)
            s1 = r1 * _row_sum(g * v, sums, 5, at.row, rows, block, blocks, PHASE)
            if PHASE != "reduce":
                d = (3 * w3 * r3) * (v * v) * (g - (v * v * v) * (r3 * s3 * share))
                d += (2 * w2 * r2) * v * (g - (v * v) * (r2 * s2 * share))
                at.store(d_input, width, d + (w1 * r1) * (g - v * (r1 * s1 * share)))
            return totals[0] + s3, totals[1] + s2, totals[2] + s1, totals[3] + g

        zeros = ct.zeros((ROWS, 1), ct.float32)
        start = zeros, zeros, zeros, ct.zeros((ROWS, BLOCK), ct.float32)
        sum3, sum2, sum1, bias_sum = _descend(
            x, x_stride, grad, grad_stride, group, groups, block, rows, width, start, visit, STAGES, VEC, ROWS, BLOCK
        )
        if PHASE != "reduce":
            # Every block of a row sees the whole row's share, so only the first counts it.
            for which, total in ct.static_iter(enumerate((sum3, sum2, sum1))):
                tiles.store(d_weight, 3 * task + which, ct.where(block == 0, ct.sum(total), 0.0))
            tiles.store(d_bias, task, ct.sum(bias_sum))

    tiles.for_each(groups * blocks, work)


@Kernel
def _sum_partials(
    a: Array, a_out: Array, a_count: int, a_width: int, b: Array, b_out: Array, b_count: int, b_width: int,
    c: Array, c_out: Array, c_count: int, c_width: int, ROWS: int, BLOCK: int,
) -> None:
    """Add up the partial sums of up to three parameters' gradients, in one launch."""

    def strip(partials: Array, out: Array, count: int, width: int, block: Tile) -> Tile:
        """Sum this block of columns if it belongs to this gradient, and return its index within the next gradient."""
        if partials is not None:
            if (block >= 0) & (block * BLOCK < width):
                total = ct.zeros((ROWS, BLOCK), ct.float32)
                for step in range(tiles.short(ct.cdiv(count, ROWS))):
                    total += tiles.place(step, block, count, width, ROWS, BLOCK, 1).load(partials, width)
                _leave_columns(out, 0, block, width, total, 1)
        return block - ct.cdiv(width, BLOCK)

    def work(block: Tile) -> None:
        strip(c, c_out, c_count, c_width, strip(b, b_out, b_count, b_width, strip(a, a_out, a_count, a_width, block)))

    tiles.for_each(ct.cdiv(a_width, BLOCK) + ct.cdiv(b_width, BLOCK) + ct.cdiv(c_width, BLOCK), work)
