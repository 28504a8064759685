"""How the divergence's kernels are tiled, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

TUNING = Tuning({"generic": Tile(), "sm80": Tile(2048, 8), "ascend-910b": ascend_tile(40)})
