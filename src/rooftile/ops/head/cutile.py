"""The cuTile kernel."""

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles


@Kernel
def _scale(x: Array, factor: Array, size: int, BLOCK: int) -> None:
    by, body = tiles.load(factor, 0), tiles.aligned(size, 8)

    def multiply(at: Tile, mask: Tile) -> None:
        tiles.store(x, at, tiles.load(x, at, mask) * by, mask)

    def work(block: Tile) -> None:
        place = tiles.place(0, block, 1, body, 1, BLOCK, 8)
        multiply(place.cols, place.mask)

    if by != 1:
        tiles.for_each(ct.cdiv(body, BLOCK), work)
        if ct.bid(0) == 0:
            multiply(body + tiles.lanes(8), body + tiles.lanes(8) < size)
