"""RoPE's tiles of positions, heads and channels, for each profile."""

from typing import NamedTuple

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile


class RopeTiles(NamedTuple):
    rotate: Tile
    #: Backward through the norms holds about twice the tiles that forward does.
    normed_backward: Tile


TUNING = Tuning(
    {
        "generic": RopeTiles(Tile(), Tile(1024)),
        "sm80": RopeTiles(Tile(1024, 4), Tile(2048, 4)),
        "ascend-910b": RopeTiles(ascend_tile(12), ascend_tile(24)),
    }
)
