"""How the tensors are cut into chunks, for each profile."""

from typing import NamedTuple

from rooftile.ops.adamw.operands import GROUP
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, Tuning


class AdamWTiles(NamedTuple):
    """A chunk is `tiles` tiles of `groups` groups each. A program looks up its tensor once per chunk."""

    groups: int
    tiles: int
    warps: int

    @property
    def chunk(self) -> int:
        return self.tiles * self.groups * GROUP


# Each thread holds eight elements of a tile, so that all dtypes are spread over the threads in the same way.
TUNING = Tuning({"generic": AdamWTiles(32, 8, 4), "gfx942": AdamWTiles(64, 8, 4)})


def obstacle(profile: Profile) -> str:
    has_warps = bool(profile.warp_size)
    return "" if has_warps else "its kernels take their tensors' addresses from a table, which this compiler may not do"


def plan(profile: Profile, tiles: AdamWTiles, tasks: int) -> Plan:
    return Plan(min(tasks, profile.max_programs), GROUP, tiles.warps, rows=tiles.groups)
