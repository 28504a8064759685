"""How the divergence's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile


class DivergenceTiles(NamedTuple):
    #: `one_pass` is for kernels that read a row once. `two_passes` is for the one that normalises and then compares.
    one_pass: Tile = Tile()
    two_passes: Tile = Tile()


_NVIDIA = DivergenceTiles(Tile(2048, 4), Tile(2048, 8))

TUNING = Tuning(
    {"generic": DivergenceTiles(), "sm80": _NVIDIA, "ascend-910b": DivergenceTiles(ascend_tile(40), ascend_tile(40))}
)
