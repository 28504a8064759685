"""How softmax's kernels are tiled, for each profile. A line is what one softmax runs over."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.teams import HeldTile
from rooftile.runtime.tiling import (
    MIN_BLOCK,
    Plan,
    RowTile,
    Tile,
    Tuning,
    ascend_rows,
    ceil_div,
    next_power_of_2,
    round_up,
    whole_rows,
)

#: The most programs that share one line.
MAX_PARTS = 256
# In a row shorter than this, the unaligned ends are too large a part for wide loads of the body to pay off.
_MIN_BODY = 64
# The count of columns that a program takes in a softmax over a middle dimension.
_STRIP = 64


class TeamTile(NamedTuple):
    """The tile of a team: programs that each read one part of a line twice, and wait for each other in between."""

    block: int
    warps: int
    #: The bytes that each program reads, chosen so that the parts in flight fit in L2.
    part_bytes: int
    #: The range of a team's size. A line of fewer parts fits in L2 anyway, and a larger team loses too much by waiting.
    fewest: int
    most: int


class SoftmaxTiles(NamedTuple):
    #: The tiles for rows that a program holds whole, with and without 16-byte alignment.
    softmax: RowTile = RowTile(2048, 4, widest=4096)
    unaligned: RowTile = RowTile(1024, 2, widest=2048)
    #: The largest tiles for reading a wide row, or a strip of columns, twice.
    twice: Tile = Tile()
    strips: Tile = Tile()
    #: The tile for parts of lines, where lines are too few to fill the device.
    parts: Tile = Tile(2048, 2)
    #: A row that is read twice gets a block of (its bytes / this) elements. A lower value keeps fewer rows in L2.
    twice_bytes: int = 8
    #: If these are set, long rows or strips are handled by teams.
    row_team: TeamTile | None = None
    strip_team: TeamTile | None = None
    #: How many times a program polls for its team before it reduces their parts itself, so that it never hangs.
    patience: int = 1000
    #: If set, contiguous rows that are not 16-byte aligned get wide loads too. The tile holds a row's aligned body.
    ragged: RowTile | None = None
    #: If set, teams hold long rows in their registers, and read them only once.
    held: HeldTile | None = None


_NVIDIA = SoftmaxTiles(
    softmax=RowTile(4096, 4, 8192),
    unaligned=RowTile(1024, 2, 4096),
    twice=Tile(32768, 32),
    strips=Tile(16384, 16),
    parts=Tile(4096, 4),
    ragged=RowTile(1024, 1, 16384),
)
_HOPPER = _NVIDIA._replace(
    row_team=TeamTile(4096, 8, 32768, 8, 64),
    strip_team=TeamTile(4096, 4, 65536, 8, 16),
    held=HeldTile(8192, warps=4, registers=64, fewest=5),
)
_AMD = SoftmaxTiles(softmax=RowTile(2048, 4, widest=8192), twice=Tile(8192, 16))
# cuTile has no eviction hints, and no kernel for ragged rows.
_CUTILE = _NVIDIA._replace(twice_bytes=4, ragged=None)

TUNING = Tuning(
    {
        "generic": SoftmaxTiles(),
        "sm80": _NVIDIA,
        "sm90": _HOPPER,
        "gfx942": _AMD,
        "ascend-910b": SoftmaxTiles(ascend_rows(12), ascend_rows(24)),
    },
    cutile={"sm80": _CUTILE, "sm90": _CUTILE._replace(row_team=TeamTile(4096, 4, 32768, 8, 64))},
)


class Lines(NamedTuple):
    """The plan of a kernel that reads each line twice."""

    plan: Plan
    #: The length of the part of a line that one program takes.
    span: int
    #: Whether the programs that share a line wait for each other, within one launch.
    team: bool = False


def ragged_rows(profile: Profile, tiles: SoftmaxTiles, rows: int, width: int) -> Plan | None:
    body = width // 8 * 8
    if tiles.ragged is None or not _MIN_BODY <= body <= tiles.ragged.widest or rows > profile.max_programs:
        return None
    return whole_rows(profile, tiles.ragged, rows, body)


def long_rows(profile: Profile, tiles: SoftmaxTiles, rows: int, width: int, element_bytes: int) -> Lines:
    """Plan for rows that are read twice.

    The tile grows with the row, so that fewer rows are in flight and the second read finds them in L2.
    """
    if team := _team(profile, tiles.row_team, rows, width, 1, element_bytes):
        return team
    block = min(tiles.twice.block, max(2 * MIN_BLOCK, next_power_of_2(width * element_bytes) // tiles.twice_bytes))
    warps = min(tiles.twice.warps, block // (2 * MIN_BLOCK)) or 1
    plan, span, _ = _split(profile, tiles, Tile(block, warps), rows, width, 1)
    # With few elements per thread, cap the registers for full occupancy. An unaligned row's ends would need more.
    if plan.block == plan.warps * 2 * MIN_BLOCK and plan.warps >= 16 and width % 16 == 0:
        plan = plan._replace(registers=profile.lane_registers // 64)
    return Lines(plan, span)


def strips(profile: Profile, tiles: SoftmaxTiles, stacks: int, length: int, across: int, element_bytes: int) -> Lines:
    """Plan a softmax over the middle of (stacks, length, across). A program takes a strip of the last dimension."""
    # Short lines leave room for a wider strip.
    strip = min(next_power_of_2(across), max(_STRIP, min(MIN_BLOCK, 4096 // next_power_of_2(length))))
    block = min(tiles.strips.block, max(4 * MIN_BLOCK, next_power_of_2(length * strip * element_bytes) // 16))
    tile = Tile(block, min(tiles.strips.warps, max(1, block // (4 * MIN_BLOCK))))
    lines = stacks * ceil_div(across, strip)
    team = _team(profile, tiles.strip_team, lines, length, strip, element_bytes)
    plan, span, together = team or _split(profile, tiles, tile, lines, length, strip)
    return Lines(plan._replace(block=strip, rows=plan.block // strip), span, together)


def _team(
    profile: Profile, tile: TeamTile | None, lines: int, length: int, strip: int, element_bytes: int
) -> Lines | None:
    """Plan teams if one line per core would outgrow L2, and otherwise return None.

    A team must fit on the device with room to spare.
    """
    if tile is None or not profile.teams:
        return None
    wanted = ceil_div(length * strip * element_bytes, tile.part_bytes)
    span = round_up(ceil_div(length, wanted), max(1, tile.block // strip if strip > 1 else MIN_BLOCK))
    parts = ceil_div(length, span)
    if not tile.fewest <= parts <= min(tile.most, profile.cores // 2):
        return None
    if 2 * lines <= profile.cores or lines * parts > profile.max_programs:
        return None
    return Lines(Plan(lines * parts, tile.block, tile.warps), span, True)


def _split(profile: Profile, tiles: SoftmaxTiles, tile: Tile, lines: int, length: int, strip: int) -> Lines:
    """Plan one program per line, or several if the lines are too few to fill the device."""
    parts = 1
    if 2 * lines <= profile.cores and length * strip > 2 * tiles.twice.block:
        tile, parts = tiles.parts, min(MAX_PARTS, 8 * profile.cores // lines)
    # A program counts its elements in 32 bits.
    span = round_up(ceil_div(length, max(parts, ceil_div(length, 2**30))), tile.block // strip)
    return Lines(Plan(min(lines * ceil_div(length, span), profile.max_programs), *tile), span)
