"""How the experts' kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ceil_div, next_power_of_2


class ProductTile(NamedTuple):
    """The tile of a matmul of 16-bit operands. Each step covers `depth` elements of the summed dimension."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    #: If nonzero, the grid has only this many programs per core, and they loop over the tiles.
    per_core: int = 0
    #: If nonzero, a cap on each thread's registers, so that two programs fit on a core.
    registers: int = 0


class MoeTiles(NamedTuple):
    multiply: ProductTile
    activate: ProductTile
    outer_products: ProductTile
    differentiate: Tile = Tile(1024, 4)
    combine: Tile = Tile(2048, 4)
    #: If set, this replaces `multiply` in FP8 backward, which needs registers for a second, full-precision accumulator.
    fp8_backward: ProductTile | None = None
    #: The matmuls in Gluon take products of at least this many multiplications.
    large_work: int = 2**33


_SMALL = ProductTile(64, 64, 32, 4, 1)
_AMPERE = ProductTile(128, 128, 32, 8, 3)
TUNING = Tuning(
    {
        "generic": MoeTiles(_SMALL, _SMALL, _SMALL),
        "ascend-910b": MoeTiles(_SMALL, _SMALL._replace(rows=16), _SMALL),
        "sm80": MoeTiles(_AMPERE, _AMPERE, _AMPERE),
        "sm90": MoeTiles(
            multiply=ProductTile(128, 256, 64, 8, 4, per_core=1),
            activate=ProductTile(128, 256, 64, 8, 4, per_core=1),
            outer_products=ProductTile(128, 128, 64, 4, 3),
            fp8_backward=ProductTile(128, 128, 64, 8, 4, per_core=1),
        ),
    }
)


@lru_cache(1024)
def fitted(tile: ProductTile, itemsize: int, width: int, height: int = 2**20) -> ProductTile:
    """Shrink the tile to fit the result. fp32 does not use the matrix units, so it gets a small tile."""
    if itemsize == 4:
        tile = _SMALL._replace(rows=min(tile.rows, _SMALL.rows), depth=MIN_ROW)
    # The gate and `up` each get half of the columns, so the minimum width is doubled.
    rows, cols = max(MIN_ROW, next_power_of_2(height)), max(2 * MIN_ROW, next_power_of_2(width))
    if rows >= tile.rows and cols >= tile.cols:
        return tile
    return ProductTile(min(rows, tile.rows, 128), min(cols, tile.cols, 128), tile.depth, 4, min(tile.stages, 3))


def plan(profile: Profile, tile: ProductTile, tiles: int) -> Plan:
    programs = min(tiles, tile.per_core * profile.cores or tiles, profile.max_programs)
    return Plan(programs, tile.cols, tile.warps, tile.stages, tile.rows, min(tile.registers, profile.lane_registers))


def row_tiles(tile: ProductTile, rows: int, experts: int) -> int:
    """Return an upper bound on the count of row tiles, given that no tile spans two experts."""
    return min(rows, ceil_div(rows, tile.rows) + experts - 1)
