"""Tiles, and the launch plans that several ops share. Kernels loop, so any number of programs is right."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import torch

from rooftile.runtime.profiles import Profile

T = TypeVar("T")

# Smaller blocks save no time, and each size is one more kernel to compile.
MIN_BLOCK, MIN_ROW = 256, 16
_MAX_REGISTERS = 255
# With this much on its way to each core, memory is kept busy.
_IN_FLIGHT_BYTES = 64 * 1024
_ASCEND_BUFFER_BYTES = 192 * 1024


@dataclass(frozen=True, eq=False)
class Tuning(Generic[T]):
    """A family's tiles by profile name. One for "generic" is needed, and cuTile's default to Triton's."""

    triton: dict[str, T]
    cutile: dict[str, T] = field(default_factory=dict)

    def tiles(self, profile: Profile, language: str) -> T:
        known = self.triton | self.cutile if language == "cutile" else self.triton
        return next(known[name] for name in (profile.name, *profile.like, "generic") if name in known)


class Tile(NamedTuple):
    """The elements that a program holds at once, and the warps that share them."""

    block: int = 2048
    warps: int = 4


class RowTile(NamedTuple):
    """A tile of whole rows: many short ones, or one that is longer than `block` and gets more warps."""

    block: int
    warps: int
    #: The widest row that a program holds. Wider ones are read twice.
    widest: int
    #: If set, only this many `block`s are at work on a core, and the programs loop over the rows.
    per_core: int = 0
    #: Otherwise, a cap on each thread's registers.
    registers: int = 0
    #: Whether a row that fills at most 5/8 of a long tile gets half the warps, which then have no idle lanes.
    snug: bool = False


def ascend_tile(live_tiles: int) -> Tile:
    """The largest of which so many, in fp32, fit half of Ascend's buffer. Double buffering takes the other half.

    A kernel's count of live tiles is an estimate, which `make check-ascend` confirms.
    """
    return Tile(1 << (_ASCEND_BUFFER_BYTES // 2 // (4 * live_tiles)).bit_length() - 1)


def ascend_rows(live_tiles: int, per_core: int = 0) -> RowTile:
    block, warps = ascend_tile(live_tiles)
    return RowTile(block, warps, widest=block, per_core=per_core)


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


def per_row(profile: Profile, tile: Tile, rows: int, width: int) -> Plan:
    """A program per row. The tile shrinks to a narrow row, keeping each warp's share."""
    block = min(tile.block, max(MIN_BLOCK, next_power_of_2(width)))
    return Plan(min(rows, profile.max_programs), block, max(1, tile.warps * block // tile.block))


def live_lanes(profile: Profile, plan: Plan, width: int, vector: int) -> int:
    """Of a tile of whole rows, if every thread has lanes beyond the width, and else 0. Few values recompile little."""
    lanes = round_up(width, max(plan.block // 8, plan.warps * profile.warp_size * vector))
    return lanes if profile.warp_size and lanes < plan.block else 0


@lru_cache(1024)
def tiled(profile: Profile, tile: Tile, rows: int, width: int) -> Plan:
    """A program per 2-D tile, for kernels that need no whole row."""
    # A flattened tensor is one row, whose length must not choose the kernel.
    width = round_up(width, tile.block) if rows == 1 else width
    return whole_rows(profile, RowTile(*tile, widest=tile.block), rows, width)


@lru_cache(1024)
def whole_rows(profile: Profile, tile: RowTile, rows: int, width: int, element_bytes: int = 0) -> Plan:
    """Tiles of whole rows where those fit, and else of a row's blocks.

    `element_bytes`, over all the tensors that a looping kernel reads, decides how many tiles it can fetch ahead.
    """
    block = max(MIN_ROW, next_power_of_2(width)) if width <= tile.widest else min(tile.block, tile.widest)
    height, scale = max(1, tile.block // block), max(1, block // tile.block)
    if tile.snug and scale > 1 and 8 * width <= 5 * block:
        scale //= 2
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
