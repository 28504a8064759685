"""How the norms' kernels are tiled, for each profile."""

from functools import lru_cache
from typing import NamedTuple

from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import MIN_ROW, Plan, RowTile, Tile, Tuning, ascend_rows, ascend_tile, ceil_div


class NormTiles(NamedTuple):
    #: The tiles of kernels that sum along rows.
    norm: RowTile = RowTile(2048, 4, widest=4096)
    norm_backward: RowTile = RowTile(2048, 4, widest=2048, per_core=2)
    #: The tiles of kernels that never need a whole row.
    columns: RowTile = RowTile(2048, 4, widest=1024)
    columns_backward: RowTile = RowTile(2048, 4, widest=1024, per_core=2)
    #: The tiles of both kinds of kernel for unaligned rows. Those are loaded element by element, which spreads a short
    #: row over many warps.
    unaligned: RowTile = RowTile(1024, 2, widest=2048, per_core=8)
    unaligned_columns: RowTile = RowTile(1024, 2, widest=1024, per_core=8)
    #: The tile of the kernel that adds up the parameters' partial gradients.
    partials: Tile = Tile()
    #: If set, these replace `norm` and `norm_backward` for gated norms, whose extra arithmetic needs more threads.
    gated: RowTile | None = None
    gated_backward: RowTile | None = None
    #: Whether rows that are aligned to only 2 or 4 elements get loads of that width, and the tiles of aligned rows.
    part_vectors: bool = False
    #: If set, the tile of short rows that are loaded 2 elements at a time, which need more threads.
    pairs: RowTile | None = None

    def for_pass(self, backward: bool, whole_rows: bool, width: int, vector: int, gated: bool, lean: bool) -> RowTile:
        """Choose a kernel's tile. A `lean` kernel keeps few values per element.

        On unaligned rows, any other kernel would run out of registers in a `snug` tile.
        """
        if vector == 1:
            tile = self.unaligned if whole_rows else self.unaligned_columns
            tile = tile._replace(snug=tile.snug and lean)
        elif gated and self.gated and self.gated_backward:
            return self.gated_backward if backward else self.gated
        elif not whole_rows:
            return self.columns_backward if backward else self.columns
        elif vector == 2 and self.pairs and width <= self.pairs.widest:
            tile = self.pairs
        else:
            return self.norm_backward if backward else self.norm
        return tile if backward else tile._replace(per_core=0)


_NVIDIA = NormTiles(
    norm=RowTile(2048, 2, widest=32768),
    norm_backward=RowTile(2048, 2, widest=16384, per_core=4),
    columns=RowTile(4096, 4, widest=1024),
    columns_backward=RowTile(2048, 4, widest=1024, per_core=4),
    unaligned=RowTile(512, 2, widest=16384, per_core=16, snug=True),
    unaligned_columns=RowTile(256, 2, widest=64, per_core=16),
    partials=Tile(4096, 8),
    part_vectors=True,
    pairs=RowTile(1024, 2, widest=1024, per_core=8),
)
# cuTile spends more on computing a program's addresses, and uses more registers.
_CUTILE = _NVIDIA._replace(
    norm=RowTile(4096, 4, widest=32768, registers=80),
    norm_backward=RowTile(4096, 8, widest=16384, per_core=2),
    unaligned=RowTile(1024, 2, widest=4096, per_core=8),
    unaligned_columns=NormTiles().unaligned_columns,
    part_vectors=False,
)
_AMD = NormTiles(norm=RowTile(2048, 4, widest=16384), norm_backward=RowTile(2048, 4, widest=8192, per_core=2))
_LOOPING = ascend_rows(24, per_core=1)
_ASCEND = NormTiles(
    norm=ascend_rows(12),
    norm_backward=_LOOPING,
    columns=ascend_rows(12)._replace(widest=1024),
    columns_backward=_LOOPING,
    unaligned=_LOOPING,
    unaligned_columns=_LOOPING,
    partials=ascend_tile(12),
)
# A layer norm's mean is one more sum along the row, so a row is best kept within few warps.
_NVIDIA_LAYER = _NVIDIA._replace(
    norm=RowTile(1024, 1, widest=32768, snug=True),
    norm_backward=RowTile(1024, 1, widest=16384, per_core=8, snug=True),
    pairs=None,
    gated=RowTile(2048, 4, widest=32768),
    gated_backward=RowTile(2048, 2, widest=16384, per_core=4),
)

TUNING = Tuning(
    {"generic": NormTiles(), "sm80": _NVIDIA, "gfx942": _AMD, "ascend-910b": _ASCEND}, cutile={"sm80": _CUTILE}
)
LAYER_TUNING = Tuning(TUNING.triton | {"sm80": _NVIDIA_LAYER})


@lru_cache(256)
def column_sums(profile: Profile, tile: Tile, *shapes: tuple[int, ...]) -> Plan:
    """Plan one program per strip of columns of each matrix. Tall matrices get narrow strips, to use more cores."""
    block = tile.block // MIN_ROW if max(shapes, key=lambda shape: shape[1])[0] <= MIN_ROW else MIN_ROW
    strips = sum(ceil_div(width, block) for _, width in shapes)
    return Plan(min(strips, profile.max_programs), block, tile.warps, rows=tile.block // block)
