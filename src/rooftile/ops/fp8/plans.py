"""How the FP8 kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, RowTile, Tile, Tuning, ascend_rows, ceil_div, tiled


class Fp8Tiles(NamedTuple):
    #: The two stages of the amax.
    whole: RowTile = RowTile(2048, 4, widest=2048, per_core=2)
    finish: Tile = Tile()
    #: The cast, without and with a transposed copy.
    cast: Tile = Tile()
    transposing: RowTile = RowTile(2048, 4, widest=64)
    #: The amax's second stage, when each row has its own scale.
    lines: RowTile = RowTile(1024, 4, widest=32)
    #: A gated activation's amax, its cast, and the cast of its gradients.
    gated_whole: RowTile = RowTile(1024, 4, widest=1024, per_core=2)
    gated: RowTile = RowTile(1024, 4, widest=64)
    gated_backward: RowTile = RowTile(1024, 4, widest=32)


_NVIDIA = Fp8Tiles(
    whole=RowTile(16384, 16, widest=16384, per_core=4),
    finish=Tile(4096, 8),
    cast=Tile(4096, 4),
    transposing=RowTile(8192, 4, 128),
    gated_whole=RowTile(4096, 8, widest=4096, per_core=8),
    gated=RowTile(2048, 4, 256),
    gated_backward=RowTile(4096, 8, 64),
)

TUNING = Tuning({"generic": Fp8Tiles(), "sm80": _NVIDIA, "ascend-910b": Fp8Tiles(whole=ascend_rows(12, per_core=1))})


@lru_cache(1024)
def whole_tensor(profile: Profile, tile: RowTile, rows: int, width: int) -> Plan:
    """Plan a few programs for each core, which loop over all the tiles."""
    plan = tiled(profile, Tile(tile.block, tile.warps), rows, width)
    return Plan(min(plan.programs, tile.per_core * profile.cores), *plan[1:])


def lines(profile: Profile, tile: RowTile, count: int) -> Plan:
    programs = min(ceil_div(count, tile.widest), profile.max_programs)
    return Plan(programs, tile.widest, tile.warps, rows=tile.block // tile.widest)


@lru_cache(1024)
def transposing(profile: Profile, tile: RowTile, rows: int, width: int) -> Plan:
    """Plan one program per tile. A tile spans whole cache lines in both directions."""
    block, height = tile.widest, tile.block // tile.widest
    programs = min(ceil_div(rows, height) * ceil_div(width, block), profile.max_programs)
    return Plan(programs, block, tile.warps, rows=height)
