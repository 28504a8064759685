"""Launches the experts' matmuls in Gluon. Each function returns False, and launches nothing, if it does not serve."""

from importlib import import_module
from typing import Any

from torch import Tensor

from rooftile.ops.moe import plans
from rooftile.ops.moe.operands import Product, SortedRows
from rooftile.runtime import hopper
from rooftile.runtime.hopper import COLS, DEPTH, HALF, ROWS, described
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import ceil_div

_Launcher = Launcher[plans.MoeTiles]


def multiply(launcher: _Launcher, out: Tensor, starts: Tensor, product: Product, places: Tensor | None) -> bool:
    (x, order), weight, bias, reduced, _, fp8 = product
    experts, width, depth = weight.shape
    if order is not None or reduced is not None or fp8 or not _is_large(launcher, len(x), width, depth):
        return False
    # Where the terms go down the rows, a last step that is not full would read the next expert's.
    transposed = weight.is_contiguous()
    if not (transposed or (weight.mT.is_contiguous() and depth % DEPTH == 0)) or weight.numel() // 8 >= 2**31:
        return False
    matrices = (weight if transposed else weight.mT).flatten(0, 1)
    if not hopper.are_describable(x.dtype, x, matrices, out):
        return False
    tiles = (ceil_div(len(x), ROWS) + experts) * ceil_div(width, COLS)
    operands = described(x), described(matrices, *((COLS, DEPTH) if transposed else (DEPTH, COLS))), bias
    args = starts, experts, *operands, out, places, width, transposed
    launcher.launch(_kernels()._sorted_products, hopper.plan(launcher, tiles), *args)
    return True


def sum_outer_products(launcher: _Launcher, out: Tensor, starts: Tensor, left: SortedRows, right: SortedRows) -> bool:
    experts, height, width = out.shape
    if height % HALF or not _is_large(launcher, left.height, height, width):
        return False
    if not hopper.are_describable(out.dtype, left.data, right.data, matrices := out.flatten(0, 1)):
        return False
    tasks = experts * ceil_div(height, ROWS) * ceil_div(width, COLS)
    operands = [hopper.described_in_runs(x.gathered(), DEPTH, cols) for x, cols in ((left, HALF), (right, COLS))]
    args = starts, tasks, *operands, described(matrices), height
    launcher.launch(_kernels()._sorted_outer_products, hopper.plan(launcher, tasks), *args)
    return True


def _is_large(launcher: _Launcher, rows: int, width: int, depth: int) -> bool:
    """A bias or an adapter would leave the tiles nearly empty, and a small product takes less time than its launch."""
    return min(width, depth) >= ROWS and rows * width * depth >= launcher.tiles.large_work and hopper.runs_on(launcher)


def _kernels() -> Any:
    return import_module("rooftile.ops.moe.gluon")
