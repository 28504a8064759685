"""How neighborhood attention's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tuning, ceil_div


class BandTile(NamedTuple):
    """The positions that a program owns, and those that it meets at once. It suits 16-bit heads of 128 channels."""

    rows: int
    cols: int
    warps: int
    stages: int


TUNING = Tuning({"generic": BandTile(32, 32, 2, 1), "sm80": BandTile(64, 32, 4, 3)})


def band(profile: Profile, tile: BandTile, lines: int, length: int, channels: int, itemsize: int) -> Plan:
    """For attention over `lines` sequences."""
    rows, cols, warps, stages = tile
    # Without the matrix units, fp32 takes four times the registers.
    excess = channels * (itemsize // 2) ** 2 // 128
    if excess > 1:
        rows, cols, stages = max(MIN_ROW, rows // excess), MIN_ROW, 1
        warps = min(profile.max_warps, warps * (2 if excess > 4 else 1))
    return Plan(min(lines * ceil_div(length, rows), profile.max_programs), cols, warps, stages, rows)
