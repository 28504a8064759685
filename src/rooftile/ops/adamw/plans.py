"""How the tensors are cut into chunks, for each profile."""

from typing import NamedTuple

from rooftile.ops.adamw.operands import GROUP
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, Tuning


class AdamWTiles(NamedTuple):
    """A program looks its tensor up once for a chunk, which is several tiles of several groups."""

    groups: int
    tiles: int
    warps: int

    @property
    def chunk(self) -> int:
        return self.tiles * self.groups * GROUP


# Each thread has eight elements of a tile, so that tensors of every width lie alike among the threads.
TUNING = Tuning({"generic": AdamWTiles(32, 8, 4), "gfx942": AdamWTiles(64, 8, 4)})


def obstacle(profile: Profile) -> str:
    has_warps = bool(profile.warp_size)
    return "" if has_warps else "its kernels take their tensors' addresses from a table, which this compiler may not do"


def plan(profile: Profile, tiles: AdamWTiles, tasks: int) -> Plan:
    return Plan(min(tasks, profile.max_programs), GROUP, tiles.warps, rows=tiles.groups)
