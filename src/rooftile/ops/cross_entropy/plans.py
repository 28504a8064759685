"""How cross entropy's kernels are tiled, for each profile."""

from typing import NamedTuple

from rooftile.runtime.tiling import Tile, Tuning, ascend_tile


class MatmulTile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    #: Row tiles that run side by side, so that their operands stay in L2.
    group: int
    #: The gain over cuBLAS and separate passes falls with the hidden size, to 1% at this one.
    max_depth: int


class Tiles(NamedTuple):
    #: Forward reduces a row, block by block.
    scan: Tile = Tile()
    #: Backward maps each block on its own.
    stream: Tile = Tile()
    #: Set where a head's matmul, with the exponential inside it, keeps up with the vendor's.
    matmul: MatmulTile | None = None


_NVIDIA = Tiles(Tile(4096, 8), Tile(4096, 4))
# Blackwell's matrix units differ, so there cuBLAS keeps every matmul.
_HOPPER = _NVIDIA._replace(matmul=MatmulTile(128, 256, 64, warps=8, stages=3, group=16, max_depth=4096))

TUNING = Tuning(
    {"generic": Tiles(), "sm80": _NVIDIA, "sm90": _HOPPER, "ascend-910b": Tiles(ascend_tile(12), ascend_tile(12))},
    cutile={"sm90": _NVIDIA},
)
