"""The objective kernel's tile, for each profile. It is small, because the kernel holds many values per token."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

TUNING = Tuning({"generic": Tile(512, 4), "sm80": Tile(1024, 8), "ascend-910b": ascend_tile(128)})
