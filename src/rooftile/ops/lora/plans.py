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
# Each part leaves a sum that every other one reads.
_MAX_PARTS = 16
FEW_TOKENS = 2048


class StreamTile(NamedTuple):
    """Tokens by columns, for 16-bit operands and a rank of at most 16."""

    rows: int
    cols: int
    warps: int
    stages: int
    #: If set, the columns are cut into as many parts as give each core about this many programs.
    per_core: int = 0


class LoraTiles(NamedTuple):
    update: StreamTile
    gradients: StreamTile
    dequantize: Tile = Tile(4096, 4)
    #: Where these are set, they take the place of `update` from `large_work` on.
    reduce: StreamTile | None = None
    expand: StreamTile | None = None
    #: Multiplications in the layers' own matmuls. They then take a GPU longer than a launch takes the host.
    large_work: int = 2**35
    #: If set, this does both phases for decoding up to `FEW_TOKENS` rows, which would keep few cores busy.
    few: StreamTile | None = None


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
    """A program for each part of each tile of tokens in each lane, and the count of parts."""
    # Without the matrix units, fp32 takes a narrow tile.
    cols = 32 if itemsize == 4 else tile.cols * MIN_ROW // padded(rank)
    tiles = ceil_div(tokens, tile.rows) * lanes
    parts = max(1, min(_MAX_PARTS, tile.per_core * profile.cores // tiles))
    return Plan(min(tiles * parts, profile.max_programs), cols, tile.warps, tile.stages, tile.rows), parts


@lru_cache(1024)
def gradients(profile: Profile, tile: StreamTile, itemsize: int, *widths: int) -> Plan:
    """A program for each tile of each gradient's columns."""
    programs = min(sum(ceil_div(width, tile.cols) for width in widths), profile.max_programs)
    return Plan(programs, tile.cols, tile.warps, tile.stages, 32 if itemsize == 4 else tile.rows)


def padded(rank: int) -> int:
    return max(MIN_ROW, next_power_of_2(rank))
