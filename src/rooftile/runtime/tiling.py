"""Launch plans: pure functions of a shape and a profile. Kernels loop, so any number of programs is right."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rooftile.runtime.profiles import MatmulTile, Profile, RowTile, TeamTile, Tile

# Smaller blocks save no time, and each size is one more kernel to compile.
_MIN_BLOCK, _MIN_ROW = 256, 16
_MAX_REGISTERS = 255
# With this much on its way to each core, memory is kept busy.
_IN_FLIGHT_BYTES = 64 * 1024
# The most programs that share one row.
MAX_PARTS = 256


class Plan(NamedTuple):
    programs: int
    block: int
    warps: int
    stages: int = 1
    #: The height of a 2-D tile, or 0 for a kernel that takes one row at a time.
    rows: int = 0
    #: A cap on each thread's registers, or 0.
    registers: int = 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_2(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def temporary_size(device: torch.device) -> int:
    """Elements that a PyTorch back end takes at once: within the cache on a CPU, and else enough to hide launches."""
    return 2**19 if device.type == "cpu" else 2**25


def scan(profile: Profile, rows: int, width: int) -> Plan:
    """A program per row."""
    return Plan(min(rows, profile.max_programs), *_fit(profile.scan, width))


def sequences(profile: Profile, count: int) -> Plan:
    """A program per sequence. Every length gets the same tile."""
    return Plan(min(count, profile.max_programs), *profile.sequence)


def stream(profile: Profile, rows: int, width: int) -> Plan:
    """A program per block of a row."""
    block, warps = _fit(profile.stream, width)
    return Plan(min(rows * ceil_div(width, block), profile.max_programs), block, warps)


def resident(profile: Profile, size: int) -> Plan:
    """As many programs as the device holds at once, for a flat pass that often has nothing to do."""
    block, warps = profile.stream
    return Plan(min(ceil_div(size, block), 16 * profile.cores, profile.max_programs), block, warps)


def tiled(profile: Profile, tile: Tile, rows: int, width: int) -> Plan:
    """A program per 2-D tile, for kernels that need no whole row."""
    # A flattened tensor is one row, whose length must not choose the kernel.
    width = round_up(width, tile.block) if rows == 1 else width
    return whole_rows(profile, RowTile(*tile, widest=tile.block), rows, width)


def whole_rows(profile: Profile, tile: RowTile, rows: int, width: int, element_bytes: int = 0) -> Plan:
    """Tiles of whole rows where those fit, and else of a row's blocks.

    `element_bytes`, over all the tensors that a looping kernel reads, decides how many tiles it can fetch ahead.
    """
    block = max(_MIN_ROW, next_power_of_2(width)) if width <= tile.widest else min(tile.block, tile.widest)
    height, scale = max(1, tile.block // block), max(1, block // tile.block)
    warps = min(profile.max_warps, tile.warps * scale)
    blocks, steps, stages = ceil_div(width, block), ceil_div(rows, height), 1
    registers = min(tile.registers, profile.lane_registers // warps)
    if tile.per_core and blocks:
        per_core = max(1, tile.per_core // scale)
        steps = min(steps, max(1, per_core * profile.cores // blocks))
        if element_bytes:
            column_bytes = per_core * height * element_bytes
            ahead = max(2, ceil_div(_IN_FLIGHT_BYTES, column_bytes * min(max(width, block // 2), block)))
            stages = 1 + min(ahead, profile.prefetch_bytes // (column_bytes * block))
        # Left alone, the compiler may take so many that the programs no longer fit a core together.
        registers = min(_MAX_REGISTERS, profile.lane_registers // (per_core * warps) // 8 * 8)
    return Plan(min(steps * blocks, profile.max_programs), block, warps, stages, height, registers)


def whole_tensor(profile: Profile, rows: int, width: int) -> Plan:
    """A few programs for each core, which loop over all the tiles."""
    plan = tiled(profile, Tile(*profile.whole[:2]), rows, width)
    return plan._replace(programs=min(plan.programs, profile.whole.per_core * profile.cores))


def transposing(profile: Profile, rows: int, width: int) -> Plan:
    """A program per tile, which is long enough both ways for whole cache lines."""
    block, height = profile.transposing.widest, profile.transposing.block // profile.transposing.widest
    programs = min(ceil_div(rows, height) * ceil_div(width, block), profile.max_programs)
    return Plan(programs, block, profile.transposing.warps, rows=height)


def band(profile: Profile, lines: int, length: int, channels: int, itemsize: int) -> Plan:
    """For attention over `lines` sequences. The profile's tile suits 16-bit heads of up to 128 channels."""
    rows, cols, warps, stages = profile.band
    # Without the matrix units, fp32 takes four times the registers.
    excess = channels * (itemsize // 2) ** 2 // 128
    if excess > 1:
        rows, cols, stages = max(_MIN_ROW, rows // excess), _MIN_ROW, 1
        warps = min(profile.max_warps, warps * (2 if excess > 4 else 1))
    return Plan(min(lines * ceil_div(length, rows), profile.max_programs), cols, warps, stages, rows)


def column_sums(profile: Profile, shapes: Sequence[Sequence[int]]) -> Plan:
    """A program per strip of columns of each matrix. A tall one gets narrow strips, which spread it over the cores."""
    size, warps = profile.scan
    block = size // _MIN_ROW if max(shapes, key=lambda shape: shape[1])[0] <= _MIN_ROW else _MIN_ROW
    strips = sum(ceil_div(width, block) for _, width in shapes)
    return Plan(min(strips, profile.max_programs), block, warps, rows=size // block)


class Lines(NamedTuple):
    """The plan of a kernel that reads each line twice."""

    plan: Plan
    #: The length that one program takes.
    span: int
    #: Whether the programs that share a line wait for each other, within one launch.
    team: bool = False


def long_rows(profile: Profile, rows: int, width: int, element_bytes: int) -> Lines:
    """The tile grows with the row, so that fewer rows are in flight and the second read finds them in L2."""
    if team := _team(profile, profile.row_team, rows, width, 1, element_bytes):
        return team
    block = min(profile.twice.block, max(2 * _MIN_BLOCK, next_power_of_2(width * element_bytes) // profile.twice_bytes))
    warps = min(profile.twice.warps, block // (2 * _MIN_BLOCK)) or 1
    plan, span = _split(profile, Tile(block, warps), rows, width, 1)
    # Thin threads, at full occupancy. The code for a ragged row's ends would not fit.
    if plan.block == plan.warps * 2 * _MIN_BLOCK and plan.warps >= 16 and width % 16 == 0:
        plan = plan._replace(registers=profile.lane_registers // 64)
    return Lines(plan, span)


def strips(profile: Profile, stacks: int, length: int, across: int, element_bytes: int) -> Lines:
    """The same for stacks of `length` rows, of which a program takes a strip of the `across` columns."""
    # Short lines leave room for a wider strip.
    strip = min(next_power_of_2(across), max(profile.strip, min(_MIN_BLOCK, 4096 // next_power_of_2(length))))
    block = min(profile.strips.block, max(4 * _MIN_BLOCK, next_power_of_2(length * strip * element_bytes) // 16))
    tile = Tile(block, min(profile.strips.warps, max(1, block // (4 * _MIN_BLOCK))))
    lines = stacks * ceil_div(across, strip)
    plan, span, team = _team(profile, profile.strip_team, lines, length, strip, element_bytes) or Lines(
        *_split(profile, tile, lines, length, strip)
    )
    return Lines(plan._replace(block=strip, rows=plan.block // strip), span, team)


def matmul(profile: Profile, tile: MatmulTile, rows: int, cols: int) -> Plan:
    """A program per core, each working through output tiles. `block` is the step along the inner dimension."""
    tiles = ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)
    return Plan(min(tiles, profile.cores, profile.max_programs), tile.depth, tile.warps, tile.stages)


def _team(
    profile: Profile, tile: TeamTile | None, lines: int, length: int, strip: int, element_bytes: int
) -> Lines | None:
    """For lines that would outgrow L2 with one on each core. A team must fit the device with room to spare."""
    if tile is None:
        return None
    wanted = ceil_div(length * strip * element_bytes, tile.part_bytes)
    span = round_up(ceil_div(length, wanted), max(1, tile.block // strip if strip > 1 else _MIN_BLOCK))
    parts = ceil_div(length, span)
    if not tile.fewest <= parts <= min(tile.most, profile.cores // 2):
        return None
    if 2 * lines <= profile.cores or lines * parts > profile.max_programs:
        return None
    return Lines(Plan(lines * parts, tile.block, tile.warps), span, True)


def _split(profile: Profile, tile: Tile, lines: int, length: int, strip: int) -> tuple[Plan, int]:
    """A program per line, or several where lines are too few to fill the device."""
    parts = 1
    if 2 * lines <= profile.cores and length * strip > 2 * profile.twice.block:
        tile, parts = (
            Tile(profile.scan.block, max(1, profile.scan.warps // 2)),
            min(MAX_PARTS, 8 * profile.cores // lines),
        )
    # A program counts its elements in 32 bits.
    span = round_up(ceil_div(length, max(parts, ceil_div(length, 2**30))), tile.block // strip)
    return Plan(min(lines * ceil_div(length, span), profile.max_programs), *tile), span


def _fit(tile: Tile, width: int) -> Tile:
    """Shrink a tile to a narrow row, keeping each warp's share."""
    block = min(tile.block, max(_MIN_BLOCK, next_power_of_2(width)))
    return Tile(block, max(1, tile.warps * block // tile.block))
