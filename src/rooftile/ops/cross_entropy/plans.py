"""How cross entropy's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.teams import HeldTile
from rooftile.runtime.tiling import Plan, Tile, Tuning, ascend_tile, next_power_of_2, per_row


class MatmulTile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    #: How many row tiles run side by side, so that their operands stay in L2.
    group: int
    #: The gain over cuBLAS and separate passes falls with the hidden size, to 1% at this one.
    max_depth: int


class CrossEntropyTiles(NamedTuple):
    #: Forward reduces a row, block by block.
    scan: Tile = Tile()
    #: Backward maps each block on its own.
    stream: Tile = Tile()
    #: The tile of `exp_matmul`, on devices where that keeps up with the vendor's matmul.
    matmul: MatmulTile | None = None
    #: A core's tile in the kernel that does both passes at once, and a core's share of the cache, or 0 if unknown.
    consuming: Tile = Tile()
    cached_bytes: int = 0
    #: If this is set, teams do both passes at once over long rows.
    held: HeldTile | None = None


_NVIDIA = CrossEntropyTiles(Tile(4096, 8), Tile(4096, 4), consuming=Tile(32768, 32), cached_bytes=2**18)
# Blackwell's matrix units differ, so there cuBLAS keeps every matmul.
_HOPPER = _NVIDIA._replace(
    matmul=MatmulTile(128, 256, 64, warps=8, stages=3, group=16, max_depth=4096),
    held=HeldTile(16384, warps=4, registers=96, fewest=3),
)
_ASCEND = CrossEntropyTiles(ascend_tile(12), ascend_tile(12), consuming=ascend_tile(24))

TUNING = Tuning(
    {"generic": CrossEntropyTiles(), "sm80": _NVIDIA, "sm90": _HOPPER, "ascend-910b": _ASCEND}, cutile={"sm90": _NVIDIA}
)


def consuming(profile: Profile, tiles: CrossEntropyTiles, rows: int, width: int, itemsize: int) -> Plan:
    """Give each core only as many rows at once as its share of the cache holds, and split its tile among them."""
    if not tiles.cached_bytes:
        return per_row(profile, tiles.consuming, rows, width)
    block, warps = tiles.consuming
    per_core = min(warps, max(1, tiles.cached_bytes // next_power_of_2(width * itemsize)))
    return Plan(min(rows, per_core * profile.cores, profile.max_programs), block // per_core, warps // per_core)
