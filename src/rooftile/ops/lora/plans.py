"""How the adapters' kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.ops.attention import plans as attention
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ceil_div, next_power_of_2

#: The largest count of adapters in one launch.
TOGETHER = 3
#: Every tile of tokens reads a whole adapter. Above this rank that costs more than fusing saves, so cuBLAS is used.
MAX_RANK = 32
#: Offsets within a tile are counted in 32 bits.
MAX_WIDTH = 2**22
# The columns are split into at most this many parts, because each part writes a partial sum that all others read.
_MAX_PARTS = 16
FEW_TOKENS = 2048


class StreamTile(NamedTuple):
    """A tile of tokens by columns, sized for 16-bit operands and a rank of at most 16."""

    rows: int
    cols: int
    warps: int
    stages: int
    #: If nonzero, the columns are split into enough parts to give each core about this many programs.
    per_core: int = 0


class LoraTiles(NamedTuple):
    update: StreamTile
    gradients: StreamTile
    dequantize: Tile = Tile(4096, 4)
    #: If set, these two tiles replace `update` for calls with at least `large_work` multiplications.
    reduce: StreamTile | None = None
    expand: StreamTile | None = None
    #: From this many multiplications on, the base layers' matmuls take the GPU longer than a launch takes the CPU.
    large_work: int = 2**35
    #: If set, the tile of both phases when decoding up to `FEW_TOKENS` rows, where `update` would use few cores.
    few: StreamTile | None = None
    #: One pass over a matmul's result takes as long as this many terms of its sums.
    terms_in_a_pass: int = 160
    #: cuBLAS has many sizes of tile, and so loses only about this share of its time to unfilled tiles and idle cores.
    vendors_waste: float = 0.03


TUNING = Tuning(
    {
        "generic": LoraTiles(StreamTile(32, 64, 4, 1), StreamTile(64, 64, 4, 1)),
        "sm80": LoraTiles(
            StreamTile(32, 128, 4, 3), StreamTile(64, 64, 4, 3), few=StreamTile(32, 128, 4, 3, per_core=1)
        ),
        "sm90": LoraTiles(
            update=StreamTile(32, 128, 4, 5),
            gradients=StreamTile(64, 64, 4, 6),
            reduce=StreamTile(128, 64, 4, 4, per_core=2),
            expand=StreamTile(64, 128, 4, 3, per_core=4),
            few=StreamTile(32, 128, 4, 3, per_core=1),
        ),
    }
)


def obstacle(profile: Profile) -> str:
    if profile.widen_bf16:
        return "its kernels add to bf16 tensors in place, and this compiler has no bf16"
    return attention.obstacle(profile)


@lru_cache(1024)
def update(profile: Profile, tile: StreamTile, lanes: int, tokens: int, rank: int, itemsize: int) -> tuple[Plan, int]:
    """Plan one program per lane, tile of tokens and part of the columns. Return the plan and the count of parts."""
    # fp32 does not use the matrix units, so it gets a narrow tile.
    cols = 32 if itemsize == 4 else tile.cols * MIN_ROW // padded(rank)
    tiles = ceil_div(tokens, tile.rows) * lanes
    parts = max(1, min(_MAX_PARTS, tile.per_core * profile.cores // tiles))
    return Plan(min(tiles * parts, profile.max_programs), cols, tile.warps, tile.stages, tile.rows), parts


@lru_cache(1024)
def gradients(profile: Profile, tile: StreamTile, itemsize: int, *widths: int) -> Plan:
    """Plan one program for each tile of each gradient's columns."""
    programs = min(sum(ceil_div(width, tile.cols) for width in widths), profile.max_programs)
    return Plan(programs, tile.cols, tile.warps, tile.stages, 32 if itemsize == 4 else tile.rows)


def operands(profile: Profile, longest: int) -> Plan:
    return Plan(min(ceil_div(longest, 32), profile.max_programs), 32, 4, rows=32)


def padded(rank: int) -> int:
    return max(MIN_ROW, next_power_of_2(rank))
