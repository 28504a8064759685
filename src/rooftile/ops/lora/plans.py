"""How the adapters' kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.ops.attention import plans as attention
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ceil_div, next_power_of_2

#: The adapters that one launch takes.
TOGETHER = 3
#: Every tile of tokens reads a whole adapter. Above this rank that outweighs the launches saved, and cuBLAS does it.
MAX_RANK = 32
#: Offsets within a tile are counted in 32 bits.
MAX_WIDTH = 2**22


class StreamTile(NamedTuple):
    """Tokens by columns, for 16-bit operands and a rank of at most 16."""

    rows: int
    cols: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    update: StreamTile
    gradients: StreamTile
    dequantize: Tile = Tile(4096, 4)


TUNING = Tuning(
    {
        "generic": Tiles(StreamTile(32, 64, 4, 1), StreamTile(64, 64, 4, 1)),
        "sm80": Tiles(StreamTile(32, 128, 4, 3), StreamTile(64, 64, 4, 3)),
        "sm90": Tiles(StreamTile(32, 128, 4, 5), StreamTile(64, 64, 4, 6)),
    }
)


def obstacle(profile: Profile) -> str:
    if profile.widen_bf16:
        return "its kernels add to bf16 tensors in place, and this compiler has no bf16"
    return attention.obstacle(profile)


@lru_cache(1024)
def update(profile: Profile, tile: StreamTile, tokens: int, lanes: int, rank: int, itemsize: int) -> Plan:
    """A program for each tile of tokens in each lane. Without the matrix units, fp32 takes a narrow tile."""
    cols = 32 if itemsize == 4 else tile.cols * MIN_ROW // padded(rank)
    programs = min(ceil_div(tokens, tile.rows) * lanes, profile.max_programs)
    return Plan(programs, cols, tile.warps, tile.stages, tile.rows)


@lru_cache(1024)
def gradients(profile: Profile, tile: StreamTile, itemsize: int, *widths: int) -> Plan:
    """A program for each tile of each gradient's columns."""
    programs = min(sum(ceil_div(width, tile.cols) for width in widths), profile.max_programs)
    return Plan(programs, tile.cols, tile.warps, tile.stages, 32 if itemsize == 4 else tile.rows)


def padded(rank: int) -> int:
    return max(MIN_ROW, next_power_of_2(rank))
