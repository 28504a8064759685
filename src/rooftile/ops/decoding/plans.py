"""How the keys are tiled and split among programs, for each profile."""

from typing import NamedTuple

from rooftile.ops.attention import plans as attention
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Tuning, ceil_div

#: The count of splits is capped, because the second kernel must read a partial result for each.
MOST_SPLITS = 16


class DecodingTiles(NamedTuple):
    #: The bytes of keys that a program loads at once, and the largest count of query elements that it holds.
    key_bytes: int
    query_elements: int
    warps: int
    stages: int
    #: The keys are split until each core has about this many programs.
    per_core: int


TUNING = Tuning({"generic": DecodingTiles(2**13, 2**12, 4, 1, 2), "sm80": DecodingTiles(2**14, 2**13, 4, 2, 2)})


def obstacle(profile: Profile) -> str:
    if profile.widen_bf16:
        return "its kernels write to a bf16 cache in place, and this compiler has no bf16"
    return attention.obstacle(profile)


def block(tiles: DecodingTiles, channels: int, itemsize: int) -> int:
    """Return how many keys a program loads at once. fp32 does not use the matrix units, so it gets the fewest."""
    return MIN_ROW if itemsize == 4 else min(128, max(MIN_ROW, tiles.key_bytes // (channels * itemsize)))


def splits(profile: Profile, tiles: DecodingTiles, tasks: int, keys: int, block: int) -> int:
    """Return how many splits to cut the keys into. Keys are split only as far as leaves two blocks in each split."""
    return max(1, min(MOST_SPLITS, ceil_div(tiles.per_core * profile.cores, tasks), keys // (2 * block)))
