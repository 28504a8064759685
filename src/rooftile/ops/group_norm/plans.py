"""The group norm's tiles, for each profile."""

from typing import NamedTuple

from rooftile.runtime.tiling import RowTile, Tuning, ascend_rows


class Tiles(NamedTuple):
    """With `per_core`, so few groups are at work that the second read finds them in L2."""

    group: RowTile = RowTile(2048, 4, widest=2048)
    group_backward: RowTile = RowTile(2048, 4, widest=2048)


_NVIDIA = Tiles(RowTile(8192, 8, widest=512, per_core=3), RowTile(8192, 16, widest=512, per_core=2))

TUNING = Tuning({"generic": Tiles(), "sm80": _NVIDIA, "ascend-910b": Tiles(ascend_rows(24), ascend_rows(24))})
