"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles
from rooftile.tiles import triton_magnitudes as magnitudes

_INF = tl.constexpr(float("inf"))
_DROPPED = tl.constexpr(2**18 - 1)
_KEPT = tl.constexpr(-(2**18))


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "blocks", "first"])
def _magnitudes(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, partials: tl.tensor,
    first: tl.tensor, ATOMIC: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    largest = tl.zeros([ROWS, BLOCK // 8], tl.int32)
    # Advancing the tile's coordinates costs less than a division in each iteration.
    step, block = tiles.program() // blocks, tiles.program() % blocks
    down, across = tl.num_programs(0) // blocks, tl.num_programs(0) % blocks
    for _ in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        bits = magnitudes.bits(tiles.load_tile(x, x_stride, row, cols, mask, VEC))
        largest = tl.maximum(largest, tl.max(tl.reshape(bits, [ROWS, BLOCK // 8, 8]), 2))
        wraps = block + across >= blocks
        step, block = step + down + wraps, block + across - tl.where(wraps, blocks, 0)
    slots = partials.to(tl.pointer_type(tl.int32), bitcast=True)
    if ATOMIC:
        tl.atomic_max(slots, tl.max(largest), sem="relaxed")
    else:
        tl.store(slots + first + tl.program_id(0), tl.max(largest))


@triton.jit
def _scale_for(
    a: tl.tensor, limit: tl.tensor, POWER_OF_TWO: tl.constexpr, KEEPS_INF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scale for this amax, and its inverse."""
    one = tl.full(a.shape, 1.0, tl.float32)
    factor = tl.minimum(tl.div_rn(one * limit, a), -tiles.LOWEST)
    if POWER_OF_TWO:
        factor = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where((a > 0) & (a < _INF), factor, 1.0)
    inverse = tl.div_rn(one, factor)
    if KEEPS_INF:
        inverse = tl.where(a < _INF, inverse, a)
    return factor, inverse


@triton.jit(do_not_specialize=["count"])
def _finish(
    partials: tl.tensor, count: tl.tensor, largest: tl.tensor, scale: tl.tensor, scale_inv: tl.tensor, limit: tl.tensor,
    amax_epsilon: tl.tensor, POWER_OF_TWO: tl.constexpr, KEEPS_INF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    bits = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        bits = tl.maximum(
            bits, tl.where(at < count, tl.load(partials + at, mask=at < count).to(tl.int32, bitcast=True), 0)
        )
    a = tl.max(bits).to(tl.float32, bitcast=True)
    tl.store(largest, a)
    if scale is not None:
        factor, inverse = _scale_for(tl.where(a < amax_epsilon, amax_epsilon, a), limit, POWER_OF_TWO, KEEPS_INF)
        tl.store(scale + tl.arange(0, 2), factor)
        tl.store(scale_inv, inverse)


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "out_rows", "out_width"])
def _line_magnitudes(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, of_rows: tl.tensor, of_cols: tl.tensor,
    out_rows: tl.tensor, out_width: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(out_width, BLOCK)
    for tile in range(tiles.program(), tiles.tile_count(out_rows, blocks, ROWS), tl.num_programs(0)):
        step, block = tl.cast(tile // blocks, tl.int64), tl.cast(tile % blocks, tl.int64)
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        bits = magnitudes.bits(tiles.load_tile(x, x_stride, row, cols, mask, VEC))
        if of_rows is not None:
            tl.store(of_rows + block * out_rows + row, tl.max(bits, 1)[:, None], mask=row < out_rows)
        if of_cols is not None:
            tl.store(of_cols + step * out_width + cols, tl.max(bits, 0)[None, :], mask=cols < out_width)


@triton.jit(do_not_specialize=["count", "lines"])
def _finish_lines(
    partials: tl.tensor, count: tl.tensor, lines: tl.tensor, scale: tl.tensor, scale_inv: tl.tensor, limit: tl.tensor,
    KEEPS_INF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for block in range(tiles.program(), tl.cdiv(lines, BLOCK), tl.num_programs(0)):
        bits = tl.zeros([ROWS, BLOCK], tl.int32)
        for step in range(tl.cdiv(count, ROWS)):
            row, cols, mask = tiles.place(step, block, count, lines, ROWS, BLOCK, 1)
            bits = tl.maximum(bits, tl.where(mask, tl.load(partials + row * lines + cols, mask=mask), 0))
        factor, inverse = _scale_for(tl.max(bits, 0).to(tl.float32, bitcast=True), limit, False, KEEPS_INF)
        own = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(scale + own, factor, mask=own < lines)
        tl.store(scale_inv + own, inverse, mask=own < lines)


@triton.jit
def _castable(x: tl.tensor, LIMIT: tl.constexpr, ROUND_TO_ODD: tl.constexpr) -> tl.tensor:
    """Prepare x for a cast to FP8 that may not saturate, or may first truncate to fp16. A NaN stays a NaN."""
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
    if ROUND_TO_ODD:
        # Five bits of fraction survive fp16. If the last is set when any below it was, rounding still sees them.
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits | (bits & _DROPPED) + _DROPPED) & _KEPT).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _store_cast(
    v: tl.tensor, step: tl.tensor, block: tl.tensor, scale: tl.tensor, out: tl.tensor, transposed: tl.tensor,
    out_rows: tl.tensor, out_width: tl.tensor, BY_ROW: tl.constexpr, LIMIT: tl.constexpr, ROUND_TO_ODD: tl.constexpr,
    OUT_VEC: tl.constexpr, TRANSPOSED_VEC: tl.constexpr,
) -> None:
    """Cast and store a tile. `scale` holds the scale of `out`, then of `transposed`: one per row with `BY_ROW`."""
    if out is not None:
        row, cols, mask = tiles.place(step, block, out_rows, out_width, v.shape[0], v.shape[1], OUT_VEC)
        factor = tl.load(scale + row, mask=row < out_rows) if BY_ROW else tl.load(scale)
        tiles.store_tile(out, out_width, row, cols, mask, OUT_VEC, _castable(v * factor, LIMIT, ROUND_TO_ODD))
    if transposed is not None:
        # A second copy of the scale keeps the two casts apart. Where one cast feeds both a wide store and a
        # transposition, the assembler in Triton 3.6 gives the transposition garbage.
        row, cols, mask = tiles.place(block, step, out_width, out_rows, v.shape[1], v.shape[0], TRANSPOSED_VEC)
        factor = tl.load(scale + out_rows + row, mask=row < out_width) if BY_ROW else tl.load(scale + 1)
        flipped = _castable(tl.trans(v) * factor, LIMIT, ROUND_TO_ODD)
        tiles.store_tile(transposed, out_rows, row, cols, mask, TRANSPOSED_VEC, flipped)


@triton.jit(do_not_specialize=["x_stride", "rows", "width", "out_rows", "out_width", "blocks"])
def _cast(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, scale: tl.tensor, out: tl.tensor,
    transposed: tl.tensor, out_rows: tl.tensor, out_width: tl.tensor, blocks: tl.tensor, BY_ROW: tl.constexpr,
    LIMIT: tl.constexpr, ROUND_TO_ODD: tl.constexpr, VEC: tl.constexpr, OUT_VEC: tl.constexpr,
    TRANSPOSED_VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Cast x's tiles in reverse order, so as to begin with what the amax's first stage left in the cache."""
    count = tiles.tile_count(out_rows, blocks, ROWS)
    for turn in range(tiles.program(), count, tl.num_programs(0)):
        step, block = (count - 1 - turn) // blocks, (count - 1 - turn) % blocks
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        _store_cast(
            v, step, block, scale, out, transposed, out_rows, out_width, BY_ROW, LIMIT, ROUND_TO_ODD, OUT_VEC,
            TRANSPOSED_VEC,
        )


@triton.jit
def _gated(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, at: tl.tensor, mask: tl.tensor, GELU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a gated activation and its two gradients. They are zero outside the mask."""
    x, u = tl.load(gate + at, mask=mask).to(tl.float32), tl.load(up + at, mask=mask).to(tl.float32)
    g = 0.0
    if grad is not None:
        g = tl.load(grad + at, mask=mask).to(tl.float32)
    sigmoid, slope = tiles.sigmoid_gate(x, GELU)
    return tl.where(mask, x * sigmoid * u, 0), tl.where(mask, g * u * slope, 0), tl.where(mask, g * (x * sigmoid), 0)


@triton.jit
def _gated_magnitudes(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, size: tl.tensor, partials: tl.tensor, more_partials: tl.tensor,
    GELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write each program's largest magnitude of the activation or, given `grad`, of each of the two gradients."""
    first, second = tl.zeros([BLOCK // 8], tl.int32), tl.zeros([BLOCK // 8], tl.int32)
    for block in range(tiles.program(), tl.cdiv(tl.cast(size, tl.int64), BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        product, d_gate, d_up = _gated(gate, up, grad, at, at < size, GELU)
        if grad is None:
            first = magnitudes.raised(first, product)
        else:
            first, second = magnitudes.raised(first, d_gate), magnitudes.raised(second, d_up)
    magnitudes.leave(partials, first, gate)
    magnitudes.leave(more_partials, second, gate)


@triton.jit(do_not_specialize=["rows", "width", "out_rows"])
def _gated_cast(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, rows: tl.tensor, width: tl.tensor, out_rows: tl.tensor,
    scale: tl.tensor, product: tl.tensor, product_t: tl.tensor, gate_scale: tl.tensor, d_gate: tl.tensor,
    d_gate_t: tl.tensor, up_scale: tl.tensor, d_up: tl.tensor, d_up_t: tl.tensor, GELU: tl.constexpr,
    LIMIT: tl.constexpr, GRADIENT_LIMIT: tl.constexpr, ROUND_TO_ODD: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Cast the activation and its gradients as `_cast` would. `width` and `out_rows` must be multiples of 16."""
    blocks = tl.cdiv(width, BLOCK)
    count = tiles.tile_count(out_rows, blocks, ROWS)
    for turn in range(tiles.program(), count, tl.num_programs(0)):
        step, block = (count - 1 - turn) // blocks, (count - 1 - turn) % blocks
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, 16)
        y, dg, du = _gated(gate, up, grad, row * (width // 16 * 16) + cols, mask, GELU)
        y, dg, du = magnitudes.rounded(y, gate), magnitudes.rounded(dg, gate), magnitudes.rounded(du, gate)
        _store_cast(y, step, block, scale, product, product_t, out_rows, width, False, LIMIT, ROUND_TO_ODD, 16, 16)
        _store_cast(
            dg, step, block, gate_scale, d_gate, d_gate_t, out_rows, width, False, GRADIENT_LIMIT, ROUND_TO_ODD, 16, 16
        )
        _store_cast(
            du, step, block, up_scale, d_up, d_up_t, out_rows, width, False, GRADIENT_LIMIT, ROUND_TO_ODD, 16, 16
        )
