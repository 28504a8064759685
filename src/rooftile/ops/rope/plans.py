"""RoPE's tile of positions, heads and channels, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

TUNING = Tuning({"generic": Tile(), "sm80": Tile(4096, 4), "ascend-910b": ascend_tile(12)})
