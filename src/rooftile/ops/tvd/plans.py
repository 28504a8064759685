"""The tile of `tvd`'s kernels, for each profile."""

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile

#: The count of two-bit signs in one int16. The low bit is clear for a tie, a NaN or an ignored row. Otherwise the high
#: bit is set if p < q.
PACK = 8

TUNING = Tuning({"generic": Tile(), "ascend-910b": ascend_tile(24)}, cutile={"sm80": Tile(4096, 4)})
