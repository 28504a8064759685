"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _row_sum(
    values: tl.tensor, sums: tl.tensor, which: tl.constexpr, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr,
) -> tl.tensor:
    """Return each row's sum of `values`, which is the kernel's sum number `which`.

    The "reduce" phase stores and returns only this block's part, and the "apply" phase loads the total.
    """
    slot = which * rows.to(tl.int64) + row
    if PHASE == "apply":
        total = tl.where(row < rows, tl.load(sums + slot, mask=row < rows), 0.0)
    else:
        total = tl.sum(values, 1)[:, None]
        if PHASE == "reduce":
            tl.store(sums + slot * blocks + block, total, mask=row < rows)
    return total


@triton.jit
def _two_row_sums(
    a: tl.tensor, b: tl.tensor, sums: tl.tensor, which: tl.constexpr, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr, WARPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return row sums number `which` and `which + 1`. Reducing them together synchronises the warps only once."""
    if PHASE == "whole" and WARPS:
        first, second = tl.split(tl.sum(tl.join(a, b), 1))
        first, second = first[:, None], second[:, None]
    else:
        first = _row_sum(a, sums, which, row, rows, block, blocks, PHASE)
        second = _row_sum(b, sums, which + 1, row, rows, block, blocks, PHASE)
    return first, second


@triton.jit
def _load_vector(
    vector: tl.tensor, block: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, VEC: tl.constexpr,
    FILL: tl.constexpr = 0.0,
) -> tl.tensor:
    """Load a parameter, repeated in `ROWS` rows. Before a loop, a single row would force its layout on the tiles."""
    row, cols, mask = tiles.place(0, block, ROWS, width, ROWS, BLOCK, VEC)
    if VEC == 1:
        # This adds zero. It hides the parameter's alignment, so that it is laid out as the unaligned rows are.
        vector += tl.minimum(width, 0)
    return tiles.load_tile(vector, 0, row, cols, mask, VEC, FILL)


@triton.jit
def _leave_columns(partials: tl.tensor, group: tl.tensor, block: tl.tensor, width: tl.tensor, tile: tl.tensor) -> None:
    if partials is not None:
        cols = block * tile.shape[1] + tl.arange(0, tile.shape[1])
        tl.store(partials + group * width + cols, tl.sum(tile, 0), mask=cols < width)


@triton.jit
def _inverse_rms(squares: tl.tensor, width: tl.tensor, eps: tl.tensor, inside: tl.tensor) -> tl.tensor:
    # With eps 0, a row past the end would put inf * 0 into the partial sums.
    return tl.where(inside, tl.rsqrt(squares / width + eps), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _rms_forward(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor, rows: tl.tensor,
    width: tl.tensor, blocks: tl.tensor, weight: tl.tensor, eps: tl.tensor, offset: tl.tensor, out: tl.tensor,
    summed: tl.tensor, sums: tl.tensor, ROUNDING: tl.constexpr, PHASE: tl.constexpr,
    VEC: tl.constexpr, LIVE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    width = tiles.bounded(width, LIVE)
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        block = tile % blocks
        row, cols, mask = tiles.place(tile // blocks, block, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        if residual is not None:
            v += tiles.load_tile(residual, residual_stride, row, cols, mask, VEC)
            v = v.to(summed.dtype.element_ty).to(tl.float32)
        squares = _row_sum(v * v, sums, 0, row, rows, block, blocks, PHASE)
        if PHASE != "reduce":
            tiles.store_tile(summed, width, row, cols, mask, VEC, v)
            v *= _inverse_rms(squares, width, eps, row < rows)
            if weight is not None:
                v = v.to(ROUNDING).to(tl.float32) * (_load_vector(weight, block, width, 1, BLOCK, VEC) + offset)
            tiles.store_tile(out, width, row, cols, mask, VEC, v)


@triton.jit(do_not_specialize=["rows", "groups"])
def _rms_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, d_sum: tl.tensor,
    d_sum_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, d_input: tl.tensor, d_residual: tl.tensor, d_weight: tl.tensor, groups: tl.tensor,
    sums: tl.tensor, ROUNDING: tl.constexpr, STAGES: tl.constexpr, WARPS: tl.constexpr,
    PHASE: tl.constexpr, VEC: tl.constexpr, LIVE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    width = tiles.bounded(width, LIVE)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        w = 1.0 if weight is None else _load_vector(weight, block, width, ROWS if WARPS else 1, BLOCK, VEC) + offset
        weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
        for step in tl.range(group, tiles.tile_count(rows, 1, ROWS), groups, num_stages=STAGES):
            row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            squares, along = _two_row_sums(v * v, g * w * v, sums, 0, row, rows, block, blocks, PHASE, WARPS)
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
            _leave_columns(d_weight, group, block, width, weight_sum)


@triton.jit(do_not_specialize=["rows"])
def _dyt_forward(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, alpha: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        y = tiles.tanh(tiles.load_tile(x, x_stride, row, cols, mask, VEC, None) * tl.load(alpha).to(tl.float32))
        y *= _load_vector(weight, tile % blocks, width, 1, BLOCK, VEC, None)
        if bias is not None:
            y += _load_vector(bias, tile % blocks, width, 1, BLOCK, VEC, None)
        tiles.store_tile(out, width, row, cols, mask, VEC, y)


@triton.jit(do_not_specialize=["rows", "groups"])
def _dyt_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, alpha: tl.tensor, weight: tl.tensor, d_input: tl.tensor, d_alpha: tl.tensor, d_weight: tl.tensor,
    d_bias: tl.tensor, groups: tl.tensor, STAGES: tl.constexpr, WARPS: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    a = tl.load(alpha).to(tl.float32)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        group, block = task // blocks, task % blocks
        w = _load_vector(weight, block, width, ROWS if WARPS else 1, BLOCK, VEC)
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
        _leave_columns(d_weight, group, block, width, weight_sum)
        _leave_columns(d_bias, group, block, width, bias_sum)


@triton.jit
def _inverse_rms_of_powers(
    v: tl.tensor, width: tl.tensor, eps: tl.tensor, sums: tl.tensor, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the inverse RMS of v ** 3, of v ** 2 and of v."""
    square, cube = v * v, v * v * v
    r3 = _inverse_rms(_row_sum(cube * cube, sums, 0, row, rows, block, blocks, PHASE), width, eps, row < rows)
    r2 = _inverse_rms(_row_sum(square * square, sums, 1, row, rows, block, blocks, PHASE), width, eps, row < rows)
    return r3, r2, _inverse_rms(_row_sum(square, sums, 2, row, rows, block, blocks, PHASE), width, eps, row < rows)


@triton.jit
def _three(weight: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(weight).to(tl.float32), tl.load(weight + 1).to(tl.float32), tl.load(weight + 2).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _poly_forward(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, eps: tl.tensor, out: tl.tensor, sums: tl.tensor, PHASE: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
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
) -> None:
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
            s3 = r3 * _row_sum(g * (v * v * v), sums, 3, row, rows, block, blocks, PHASE)
            s2 = r2 * _row_sum(g * (v * v), sums, 4, row, rows, block, blocks, PHASE)
            s1 = r1 * _row_sum(g * v, sums, 5, row, rows, block, blocks, PHASE)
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


@triton.jit
def _sum_columns(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, width: tl.tensor, first: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum this program's strips of one gradient, starting at `first`. Return its first strip of the next gradient."""
    if partials is not None:
        strips = tl.cdiv(tl.cast(width, tl.int64), BLOCK)
        for block in range(first, strips, tl.num_programs(0)):
            total = tl.zeros([ROWS, BLOCK], tl.float32)
            for step in range(0, tl.cdiv(count, ROWS)):
                row, cols, mask = tiles.place(step, block, count, width, ROWS, BLOCK, 1)
                total += tiles.load_tile(partials, width, row, cols, mask, 1)
            _leave_columns(out, 0, block, width, total)
        first = (first + tl.num_programs(0) - strips % tl.num_programs(0)) % tl.num_programs(0)
    return first


@triton.jit(do_not_specialize=["a_count", "b_count", "c_count"])
def _sum_partials(
    a: tl.tensor, a_out: tl.tensor, a_count: tl.tensor, a_width: tl.tensor,
    b: tl.tensor, b_out: tl.tensor, b_count: tl.tensor, b_width: tl.tensor,
    c: tl.tensor, c_out: tl.tensor, c_count: tl.tensor, c_width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Add up the partial sums of up to three parameters' gradients, in one launch."""
    first = _sum_columns(a, a_out, a_count, a_width, tiles.program(), ROWS, BLOCK)
    first = _sum_columns(b, b_out, b_count, b_width, first, ROWS, BLOCK)
    _sum_columns(c, c_out, c_count, c_width, first, ROWS, BLOCK)
