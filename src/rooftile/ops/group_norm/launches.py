"""A program for each group of each sample."""

from typing import Any

from torch import Tensor

from rooftile.ops.norm.launches import dense
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import RowTile, Tile


def forward(
    launcher: Launcher[Tile], out: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    _launch(launcher, launcher.kernels._group_forward, x, groups, (dense(weight), dense(bias), *out), eps)


def backward(
    launcher: Launcher[Tile], out: Any, x: Tensor, grad: Tensor, weight: Tensor | None, statistics: Tensor
) -> None:
    tensors = grad.contiguous(), dense(weight), statistics, *out
    _launch(launcher, launcher.kernels._group_backward, x, statistics.shape[1], tensors)


def _launch(launcher: Launcher[Tile], kernel: Any, x: Tensor, groups: int, tensors: Any, *numbers: float) -> None:
    count, rows, width, tile = len(x) * groups, x.shape[1] // groups, x.shape[2:].numel(), launcher.tiles
    plan = tiling.whole_rows(launcher.profile, RowTile(*tile, widest=tile.block), rows, width)
    plan = plan._replace(programs=min(count, launcher.profile.max_programs))
    launcher.launch(
        kernel, plan, x.contiguous(), *tensors, count, groups, rows, width, *numbers, VEC=layout.vector(width)
    )
