"""Launch plans: pure functions of a shape and a profile. Kernels loop, so any number of programs is right."""

from typing import NamedTuple

from rooftile.runtime.devices import MatmulTile, Profile, Tile

# Smaller blocks save no time, and each size is one more kernel to compile.
_MIN_BLOCK = 256


class Plan(NamedTuple):
    programs: int
    block: int
    warps: int
    stages: int = 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def scan(profile: Profile, rows: int, width: int) -> Plan:
    """A program per row."""
    return Plan(min(rows, profile.max_programs), *_fit(profile.scan, width))


def stream(profile: Profile, rows: int, width: int) -> Plan:
    """A program per block of a row."""
    block, warps = _fit(profile.stream, width)
    return Plan(min(rows * ceil_div(width, block), profile.max_programs), block, warps)


def resident(profile: Profile, size: int) -> Plan:
    """As many programs as the device holds at once, for a flat pass that often has nothing to do."""
    block, warps = profile.stream
    return Plan(min(ceil_div(size, block), 16 * profile.cores, profile.max_programs), block, warps)


def matmul(profile: Profile, tile: MatmulTile, rows: int, cols: int) -> Plan:
    """A program per core, each working through output tiles. `block` is the step along the inner dimension."""
    tiles = ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)
    return Plan(min(tiles, profile.cores, profile.max_programs), tile.depth, tile.warps, tile.stages)


def _fit(tile: Tile, width: int) -> Tile:
    """Shrink a tile to a narrow row, keeping each warp's share."""
    block = min(tile.block, max(_MIN_BLOCK, 1 << (width - 1).bit_length()))
    return Tile(block, max(1, tile.warps * block // tile.block))
