"""How the convolution's kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, Tile, Tuning, ascend_tile, ceil_div, next_power_of_2

#: The most taps whose tokens a kernel keeps in registers.
WINDOW = 4
# A longer run would lose digits in the sums of the weight's gradient.
_LONGEST_RUN = 1024


class Walk(NamedTuple):
    """A tile that holds one token from each of some runs, and moves along them."""

    block: int = 1024
    warps: int = 4
    #: The runs are made so long that about this many programs are at work on a core.
    per_core: int = 4
    #: The shortest run. Each run reads a few of its neighbours' tokens again.
    shortest: int = 8
    #: The tokens in one turn of the loop, and the turns whose loads are under way at once.
    unroll: int = 1
    stages: int = 1


class ConvolutionTiles(NamedTuple):
    walk: Walk = Walk()
    walk_backward: Walk = Walk()
    #: The kernels for more taps than `WINDOW`.
    long_filter: Tile = Tile()
    partials: Tile = Tile()


# Each thread has one 16-byte load of a token. With more than three tokens in a turn, backward spills registers.
_NVIDIA = ConvolutionTiles(Walk(512, 2, 8, 16, 3, 4), Walk(512, 2, 4, 32, 3, 4), partials=Tile(4096, 8))
_AMD = ConvolutionTiles(Walk(1024, 2, 8, 16, 3), Walk(512, 2, 6, 32, 3))
# Ascend's compiler keeps far more buffers for the walk in backward than its source has values.
_ASCEND = ConvolutionTiles(
    Walk(*ascend_tile(24), 1, 32), Walk(*ascend_tile(192), 1, 32), ascend_tile(24), ascend_tile(12)
)

TUNING = Tuning({"generic": ConvolutionTiles(), "sm80": _NVIDIA, "gfx942": _AMD, "ascend-910b": _ASCEND})


class Runs(NamedTuple):
    plan: Plan
    #: The tokens in a run.
    run: int
    #: The tiles down the tokens. Each leaves one partial sum of the parameters' gradients.
    groups: int


@lru_cache(1024)
def walked(profile: Profile, tile: Walk, tokens: int, channels: int, element_bytes: int) -> Runs:
    """`element_bytes`, over the tensors that are read, limits how many turns can be fetched ahead."""
    block = min(tile.block, max(MIN_ROW, next_power_of_2(channels)))
    height, blocks = tile.block // block, ceil_div(channels, block)
    wanted = height * max(1, tile.per_core * profile.cores // blocks)
    run = min(max(ceil_div(tokens, wanted), tile.shortest), _LONGEST_RUN)
    groups = ceil_div(tokens, height * run)
    room = profile.prefetch_bytes // (tile.per_core * tile.unroll * tile.block * element_bytes)
    # Left alone, the compiler may take so many registers that the programs no longer fit a core together.
    registers = min(255, profile.lane_registers // (tile.per_core * tile.warps) // 8 * 8)
    programs = min(groups * blocks, profile.max_programs)
    return Runs(Plan(programs, block, tile.warps, min(tile.stages, 1 + room), height, registers), run, groups)


@lru_cache(1024)
def long_filter(profile: Profile, tile: Tile, tokens: int, channels: int) -> Runs:
    """A tile holds adjacent tokens here, and a run is a whole number of tiles."""
    block = min(tile.block // 8, max(MIN_ROW, next_power_of_2(channels)))
    height, blocks = tile.block // block, ceil_div(channels, block)
    wanted = max(1, 8 * profile.cores // blocks)
    run = height * min(ceil_div(tokens, height * wanted), _LONGEST_RUN)
    groups = ceil_div(tokens, run)
    return Runs(Plan(min(groups * blocks, profile.max_programs), block, tile.warps, rows=height), run, groups)
