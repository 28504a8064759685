"""How the group norm's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ascend_tile, next_power_of_2


class GroupTile(NamedTuple):
    block: int = 2048
    warps: int = 4
    #: If nonzero, a core works on only this many groups at once, so that the second read finds them in L2.
    per_core: int = 0
    stages: int = 1


class GroupNormTiles(NamedTuple):
    group: GroupTile = GroupTile()
    group_backward: GroupTile = GroupTile()
    partials: Tile = Tile()


_NVIDIA = GroupNormTiles(GroupTile(8192, 8, per_core=3, stages=3), GroupTile(8192, 16, per_core=2), Tile(4096, 8))
_ASCEND = GroupTile(*ascend_tile(24))

TUNING = Tuning(
    {"generic": GroupNormTiles(), "sm80": _NVIDIA, "ascend-910b": GroupNormTiles(_ASCEND, _ASCEND, ascend_tile(12))}
)
# A warp's 16-byte loads cover this many columns.
_COLUMNS = 256


def plan(profile: Profile, tile: GroupTile, groups: int, channels: int, width: int) -> Plan:
    """Plan a tile that spans as many channels as possible, since threads synchronise after each set of channels."""
    cols = max(MIN_ROW, min(next_power_of_2(width), max(_COLUMNS, tile.block // next_power_of_2(channels))))
    programs = min(groups, tile.per_core * profile.cores or groups, profile.max_programs)
    registers = profile.lane_registers // (tile.per_core * tile.warps) // 8 * 8 if tile.per_core else 0
    return Plan(programs, cols, tile.warps, tile.stages, tile.block // cols, registers)
