"""How neighborhood attention's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tuning, ceil_div


class BandTile(NamedTuple):
    """A program owns `rows` positions, and steps through others `cols` at a time. Sized for 128 channels of 16 bits."""

    rows: int
    cols: int
    warps: int
    stages: int


TUNING = Tuning({"generic": BandTile(32, 32, 2, 1), "sm80": BandTile(64, 32, 4, 3)})


def band(profile: Profile, tile: BandTile, lines: int, length: int, channels: int, itemsize: int) -> Plan:
    """Plan attention over `lines` sequences, shrinking the tile for wide or fp32 heads."""
    rows, cols, warps, stages = tile
    # fp32 does not use the matrix units, so it needs four times the registers.
    excess = channels * (itemsize // 2) ** 2 // 128
    if excess > 1:
        rows, cols, stages = max(MIN_ROW, rows // excess), MIN_ROW, 1
        warps = min(profile.max_warps, warps * (2 if excess > 4 else 1))
    return Plan(min(lines * ceil_div(length, rows), profile.max_programs), cols, warps, stages, rows)
