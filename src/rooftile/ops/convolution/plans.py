"""How the convolution's kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ascend_tile, ceil_div, next_power_of_2

#: Up to this many taps, a kernel keeps the previous tokens in registers.
WINDOW = 4
# A longer run would lose precision in the sums of the weight's gradient.
_LONGEST_RUN = 1024


class Walk(NamedTuple):
    """A tile that holds one token from each of several runs, and steps along those runs."""

    block: int = 1024
    warps: int = 4
    #: The runs' length is chosen so that each core gets about this many programs.
    per_core: int = 4
    #: The minimum length of a run. Short runs are wasteful, because each rereads a few of its neighbours' tokens.
    shortest: int = 8
    #: The tokens per iteration of the loop, and the iterations whose loads are in flight at once.
    unroll: int = 1
    stages: int = 1


class ConvolutionTiles(NamedTuple):
    walk: Walk = Walk()
    walk_backward: Walk = Walk()
    #: The tile of the kernels for filters with more than `WINDOW` taps.
    long_filter: Tile = Tile()
    partials: Tile = Tile()


# Each thread makes one 16-byte load per token. With more than three tokens per iteration, backward spills registers.
_NVIDIA = ConvolutionTiles(Walk(512, 2, 8, 16, 3, 4), Walk(512, 2, 4, 32, 3, 4), partials=Tile(4096, 8))
_AMD = ConvolutionTiles(Walk(1024, 2, 8, 16, 3), Walk(512, 2, 6, 32, 3))
# For the backward kernel, Ascend's compiler allocates far more buffers than the source has live values.
_ASCEND = ConvolutionTiles(
    Walk(*ascend_tile(24), 1, 32), Walk(*ascend_tile(192), 1, 32), ascend_tile(24), ascend_tile(12)
)

TUNING = Tuning({"generic": ConvolutionTiles(), "sm80": _NVIDIA, "gfx942": _AMD, "ascend-910b": _ASCEND})


class Runs(NamedTuple):
    plan: Plan
    #: The count of tokens in a run.
    run: int
    #: The count of groups of runs. Each group writes one partial sum of the parameters' gradients.
    groups: int


@lru_cache(1024)
def walked(profile: Profile, tile: Walk, tokens: int, channels: int, element_bytes: int) -> Runs:
    """Plan the runs for a filter of up to `WINDOW` taps.

    `element_bytes`, the sum of the inputs' element sizes, limits how many iterations can be prefetched.
    """
    block = min(tile.block, max(MIN_ROW, next_power_of_2(channels)))
    height, blocks = tile.block // block, ceil_div(channels, block)
    wanted = height * max(1, tile.per_core * profile.cores // blocks)
    run = min(max(ceil_div(tokens, wanted), tile.shortest), _LONGEST_RUN)
    groups = ceil_div(tokens, height * run)
    room = profile.prefetch_bytes // (tile.per_core * tile.unroll * tile.block * element_bytes)
    # Without a cap, the compiler may use so many registers that `per_core` programs no longer fit on a core.
    registers = min(255, profile.lane_registers // (tile.per_core * tile.warps) // 8 * 8)
    programs = min(groups * blocks, profile.max_programs)
    return Runs(Plan(programs, block, tile.warps, min(tile.stages, 1 + room), height, registers), run, groups)


@lru_cache(1024)
def long_filter(profile: Profile, tile: Tile, tokens: int, channels: int) -> Runs:
    """Plan the runs for a longer filter. Here a tile holds adjacent tokens, and a run is a whole number of tiles."""
    block = min(tile.block // 8, max(MIN_ROW, next_power_of_2(channels)))
    height, blocks = tile.block // block, ceil_div(channels, block)
    wanted = max(1, 8 * profile.cores // blocks)
    run = height * min(ceil_div(tokens, height * wanted), _LONGEST_RUN)
    groups = ceil_div(tokens, run)
    return Runs(Plan(min(groups * blocks, profile.max_programs), block, tile.warps, rows=height), run, groups)
