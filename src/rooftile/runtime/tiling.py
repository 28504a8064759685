"""Tile sizes, and the launch plans that several ops share. Kernels loop, so any grid size gives correct results."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import torch

from rooftile.runtime.profiles import Profile

T = TypeVar("T")

# Smaller blocks save no time, and each size is one more kernel to compile.
MIN_BLOCK, MIN_ROW = 256, 16
_MAX_REGISTERS = 255
# Memory bandwidth is saturated when each core has this many bytes of loads in flight.
_IN_FLIGHT_BYTES = 64 * 1024
_ASCEND_BUFFER_BYTES = 192 * 1024


@dataclass(frozen=True, eq=False)
class Tuning(Generic[T]):
    """A family's tiles by profile name. `triton` must have a "generic" entry, and `cutile` falls back to `triton`."""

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
    #: If nonzero, the grid is limited to this many `block`s per core, and each program loops over rows.
    per_core: int = 0
    #: A cap on each thread's registers, or 0. It applies only if `per_core` is 0.
    registers: int = 0
    #: Whether a row that fills at most 5/8 of a long tile gets half the warps, which then have no idle lanes.
    snug: bool = False


def ascend_tile(live_tiles: int) -> Tile:
    """Return the largest tile such that `live_tiles` of them, in fp32, fit in half of Ascend's on-chip buffer.

    Double buffering takes the other half. A kernel's count of live tiles is an estimate, which `make check-ascend`
    confirms.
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
    """Return how many elements a PyTorch back end should process at once.

    On a CPU they fit in the cache. Elsewhere they are enough to hide the launch overhead.
    """
    return 2**19 if device.type == "cpu" else 2**25


def per_row(profile: Profile, tile: Tile, rows: int, width: int) -> Plan:
    """Plan one program per row. For a narrow row the tile shrinks, and the count of warps shrinks with it."""
    block = min(tile.block, max(MIN_BLOCK, next_power_of_2(width)))
    return Plan(min(rows, profile.max_programs), block, max(1, tile.warps * block // tile.block))


def live_lanes(profile: Profile, plan: Plan, width: int, vector: int) -> int:
    """Return how many columns of a whole-row tile can hold data, or 0 if no thread could skip the others.

    The count is rounded up coarsely, because each distinct value compiles another kernel.
    """
    lanes = round_up(width, max(plan.block // 8, plan.warps * profile.warp_size * vector))
    return lanes if profile.warp_size and lanes < plan.block else 0


@lru_cache(1024)
def tiled(profile: Profile, tile: Tile, rows: int, width: int) -> Plan:
    """Plan one program per 2-D tile, for kernels that never need a whole row at once."""
    # A flattened tensor is one row. Rounding its length up keeps each length from compiling another kernel.
    width = round_up(width, tile.block) if rows == 1 else width
    return whole_rows(profile, RowTile(*tile, widest=tile.block), rows, width)


@lru_cache(1024)
def whole_rows(profile: Profile, tile: RowTile, rows: int, width: int, element_bytes: int = 0) -> Plan:
    """Plan tiles that hold whole rows if the rows fit, and otherwise blocks of a row.

    `element_bytes` is the sum of the element sizes of the tensors that a looping kernel reads. It decides how many
    tiles the kernel can prefetch.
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
        # Without a cap, the compiler may use so many registers that `per_core` programs no longer fit on a core.
        registers = min(_MAX_REGISTERS, profile.lane_registers // (per_core * warps) // 8 * 8)
    return Plan(min(steps * blocks, profile.max_programs), block, warps, stages, height, registers)
