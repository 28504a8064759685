"""The cuTile kernels."""

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.ops.tvd.plans import PACK
from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles


def _words(tile: Tile, rows: int, width: int, blocks: int, ROWS: int, BLOCK: int) -> tuple[Tile, Tile]:
    """Return the offsets of the words that hold a tile's packed signs, and their mask."""
    words = ct.cdiv(width, PACK)
    place = tiles.place(*tiles.divide(tile, blocks), rows, words, ROWS, BLOCK // PACK, 1)
    return place.at(words), place.mask


@Kernel
def _forward(
    p: Array, p_stride: int, q: Array, q_stride: int, kept: Array, rows: int, width: int, blocks: int, losses: Array,
    partials: Array, signs: Array, VEC: int, ROWS: int, BLOCK: int,
) -> None:
    def work(tile: Tile) -> None:
        place = tiles.place(*tiles.divide(tile, blocks), rows, width, ROWS, BLOCK, VEC)
        read = place.mask if kept is None else place.mask & tiles.read(kept, place.row, place.row < rows, False)
        gap = tiles.load(p, place.at(p_stride), read) - tiles.load(q, place.at(q_stride), read)
        place.store(losses, width, ct.abs(gap) * 0.5)
        tiles.store(partials, tile, ct.sum(ct.abs(gap)) * 0.5)
        if signs is not None:
            codes = ct.reshape(ct.where(gap > 0, 1, ct.where(gap < 0, 3, 0)), (ROWS, BLOCK // PACK, PACK))
            at, inside = _words(tile, rows, width, blocks, ROWS, BLOCK)
            tiles.store(signs, at, ct.sum(codes << 2 * tiles.lanes(PACK)[None, None, :], 2), inside)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)


@Kernel
def _backward(
    grad: Array, grad_stride: int, signs: Array, rows: int, width: int, blocks: int, d_p: Array, d_q: Array, EACH: bool,
    VEC: int, ROWS: int, BLOCK: int,
) -> None:
    def work(tile: Tile) -> None:
        place = tiles.place(*tiles.divide(tile, blocks), rows, width, ROWS, BLOCK, VEC)
        at, inside = _words(tile, rows, width, blocks, ROWS, BLOCK)
        words = tiles.short(tiles.read(signs, at, inside))[:, :, None]
        codes = ct.reshape(words >> 2 * tiles.lanes(PACK)[None, None, :], (ROWS, BLOCK))
        half = 0.5 * (place.load(grad, grad_stride) if EACH else tiles.load(grad, 0))
        d = ct.where(codes & 1 == 0, 0.0, ct.where(codes & 2 == 0, half, -half))
        place.store(d_p, width, d)
        place.store(d_q, width, -d)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)
