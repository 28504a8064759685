"""The group norm's tile, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

TUNING = Tuning({"generic": Tile(2048, 4), "sm80": Tile(4096, 8), "ascend-910b": ascend_tile(24)})
