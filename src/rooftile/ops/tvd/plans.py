"""The tile of `tvd`'s kernels, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

#: Signs in one int16. A sign's low bit is clear at a tie, a NaN or an ignored row, and else its high bit is p < q.
PACK = 8

TUNING = Tuning({"generic": Tile(), "ascend-910b": ascend_tile(24)}, cutile={"sm80": Tile(4096, 4)})
