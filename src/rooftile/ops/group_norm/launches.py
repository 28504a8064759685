"""A program takes one group of one sample at a time."""

from typing import Any

from torch import Tensor

from rooftile.ops.group_norm.plans import Tiles
from rooftile.ops.norm.launches import dense
from rooftile.runtime import layout
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import MIN_ROW, Plan, next_power_of_2


def forward(
    launcher: Launcher[Tiles], out: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    _launch(launcher, False, x, groups, (dense(weight), dense(bias), *out), eps)


def backward(
    launcher: Launcher[Tiles], out: Any, x: Tensor, grad: Tensor, weight: Tensor | None, statistics: Tensor
) -> None:
    _launch(launcher, True, x, statistics.shape[1], (grad.contiguous(), dense(weight), statistics, *out))


def _launch(launcher: Launcher[Tiles], backward: bool, x: Tensor, groups: int, tensors: Any, *numbers: float) -> None:
    count, rows, width, profile = len(x) * groups, x.shape[1] // groups, x.shape[2:].numel(), launcher.profile
    kernel = launcher.kernels._group_backward if backward else launcher.kernels._group_forward
    tile = launcher.tiles.group_backward if backward else launcher.tiles.group
    # A tile spans as many channels as it can, since threads must meet after each run of them.
    cols = max(MIN_ROW, min(next_power_of_2(width), max(tile.widest, tile.block // next_power_of_2(rows))))
    programs = min(count, tile.per_core * profile.cores or count, profile.max_programs)
    registers = min(255, profile.lane_registers // (tile.per_core * tile.warps) // 8 * 8) if tile.per_core else 0
    plan = Plan(programs, cols, tile.warps, 1, tile.block // cols, registers)
    launcher.launch(
        kernel, plan, x.contiguous(), *tensors, count, groups, rows, width, *numbers, VEC=layout.vector(width)
    )
