"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.ops.tvd import plans
from rooftile.tiles import triton as tiles

_PACK = tl.constexpr(plans.PACK)


@triton.jit
def _words(
    signs: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers to the words that hold a tile's packed signs, and their mask."""
    words = tl.cdiv(tl.cast(width, tl.int64), _PACK)
    row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, words, ROWS, BLOCK // _PACK, 1)
    return signs + row * words + cols, mask


@triton.jit(do_not_specialize=["rows", "blocks"])
def _forward(
    p: tl.tensor, p_stride: tl.tensor, q: tl.tensor, q_stride: tl.tensor, kept: tl.tensor, rows: tl.tensor,
    width: tl.tensor, blocks: tl.tensor, losses: tl.tensor, partials: tl.tensor, signs: tl.tensor, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        read = mask if kept is None else mask & (tl.load(kept + row, mask=row < rows) != 0)
        gap = tiles.load_tile(p, p_stride, row, cols, read, VEC, None)
        gap = tl.where(read, gap - tiles.load_tile(q, q_stride, row, cols, read, VEC, None), 0.0)
        tiles.store_tile(losses, width, row, cols, mask, VEC, tl.abs(gap) * 0.5)
        if partials is not None:
            tl.store(partials + tile, tl.sum(tl.sum(tl.abs(gap), 1), 0) * 0.5)
        if signs is not None:
            # Once every nonzero gap is scaled above 2, its top two bits are its code. Comparisons would be slower.
            codes = (tl.where(gap == gap, gap, 0.0) * 2.0**127 * 2.0**127).to(tl.int32, bitcast=True) >> 30 & 3
            codes = tl.reshape(codes, [ROWS, BLOCK // _PACK, _PACK]) << 2 * tl.arange(0, _PACK)[None, None, :]
            at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
            tl.store(at, tl.sum(codes, 2).to(tl.int16), mask=inside)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _backward(
    grad: tl.tensor, grad_stride: tl.tensor, signs: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    d_p: tl.tensor, d_q: tl.tensor, EACH: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
        words = tl.load(at, mask=inside).to(tl.int32)[:, :, None]
        # Placed in a float's top two bits, a code reads as 0, 2 or -2.
        bits = tl.reshape(words << (30 - 2 * tl.arange(0, _PACK))[None, None, :], [ROWS, BLOCK]) & -(2**30)
        twice_sign = bits.to(tl.float32, bitcast=True)
        quarter = 0.25 * (tiles.load_tile(grad, grad_stride, row, cols, mask, VEC) if EACH else tl.load(grad))
        d = tl.where(twice_sign != 0, twice_sign * quarter, 0.0)
        tiles.store_tile(d_p, width, row, cols, mask, VEC, d)
        tiles.store_tile(d_q, width, row, cols, mask, VEC, -d)
