"""How the divergence's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile


class DivergenceTiles(NamedTuple):
    #: For the kernels that read a row once, and for the one that compares its sides in a second pass.
    one_pass: Tile = Tile()
    two_passes: Tile = Tile()


_NVIDIA = DivergenceTiles(Tile(2048, 4), Tile(2048, 8))

TUNING = Tuning(
    {"generic": DivergenceTiles(), "sm80": _NVIDIA, "ascend-910b": DivergenceTiles(ascend_tile(40), ascend_tile(40))}
)
