"""How attention's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, Tuning, ceil_div

#: Up to this many channels, a program has enough registers to compute the key and value gradients together.
BOTH_GRADIENTS = 128
# The elements that a program adds up at a time.
_SUMMED = 4096


class ScoreTile(NamedTuple):
    """A tile of scores. A program owns `rows` positions, and steps through the others `cols` at a time."""

    rows: int
    cols: int
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    """Each kernel's tiles, keyed by the largest count of 16-bit channels that a tile is meant for."""

    attend: dict[int, ScoreTile]
    query_gradient: dict[int, ScoreTile]
    key_gradients: dict[int, ScoreTile]
    #: Up to this many channels, plain attention goes to PyTorch's own kernels.
    vendor_channels: int = 0
    #: With more channels of fp32 than this, even the smallest tile may not fit in shared memory.
    fp32_channels: int = 512
    #: With fewer programs than this for each core, the key gradients are computed in parts.
    key_programs_per_core: float = 0


def _by_channels(*tiles: tuple[int, int, int, int]) -> dict[int, ScoreTile]:
    return {64 << number: ScoreTile(*tile) for number, tile in enumerate(tiles)}


_LEAST = 16, 16, 4, 1
_SMALL = _by_channels((32, 32, 2, 1), (32, 32, 4, 1), _LEAST)
_AMPERE = _by_channels((64, 64, 4, 3), (64, 32, 4, 2), (32, 32, 4, 1), _LEAST)
TUNING = Tuning(
    {
        "generic": AttentionTiles(_SMALL, _SMALL, _SMALL),
        "sm80": AttentionTiles(_AMPERE, _AMPERE, _AMPERE, vendor_channels=128, fp32_channels=256),
        "sm90": AttentionTiles(
            attend=_by_channels((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 8, 2), _LEAST),
            query_gradient=_by_channels((64, 64, 4, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 8, 1), _LEAST),
            key_gradients=_by_channels((64, 64, 4, 3), (64, 32, 4, 3), (128, 32, 8, 3), (64, 32, 8, 1), _LEAST),
            vendor_channels=256,
            key_programs_per_core=2.5,
        ),
    }
)


def obstacle(profile: Profile) -> str:
    if not profile.matrix_dot:
        return "Triton does not use this card's matrix units, so its kernels would be far slower than PyTorch's"
    return "" if profile.gathered_dot else "its kernels multiply gathered tiles, which this compiler may not take"


def tile_for(tiles: dict[int, ScoreTile], channels: int, itemsize: int) -> ScoreTile:
    """Choose the tile for this head size, or the last tile if the head is larger than all the keys.

    fp32 does not use the matrix units, so it needs as many registers as eight times the channels in 16 bits.
    """
    load = channels * (8 if itemsize == 4 else 1)
    return next((tile for most, tile in tiles.items() if load <= most), tiles[max(tiles)])


def plan(profile: Profile, tile: ScoreTile, planes: int, length: int, documents: int) -> Plan:
    """Plan one program per tile. Each document may add a partial tile.

    `documents` is only an upper bound, so the grid is sized for a likely count. If there are more, the programs loop.
    """
    tiles = ceil_div(length, tile.rows)
    programs = planes * (tiles + min(documents, 8 + tiles // 4))
    return Plan(min(programs, profile.max_programs), tile.cols, tile.warps, tile.stages, tile.rows)


def plan_of_sums(profile: Profile, planes: int, length: int, channels: int) -> Plan:
    rows = _SUMMED // channels
    return Plan(min(planes * ceil_div(length, rows), profile.max_programs), channels, 4, 1, rows)
