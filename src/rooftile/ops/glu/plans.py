"""The activations' tile, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

TUNING = Tuning({"generic": Tile(1024, 4), "ascend-910b": ascend_tile(12)}, cutile={"sm80": Tile(2048, 4)})
