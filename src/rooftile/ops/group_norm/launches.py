"""Launches the group norm's kernels. A program takes one group of one sample at a time."""

from typing import Any

from torch import Tensor

from rooftile.ops.group_norm import plans
from rooftile.ops.norm.launches import dense
from rooftile.ops.norm.plans import column_sums
from rooftile.runtime import layout
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients

_Launcher = Launcher[plans.GroupNormTiles]


def forward(
    launcher: _Launcher, out: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    plan, sizes, constants = _planned(launcher, launcher.tiles.group, x, groups)
    args = x.contiguous(), dense(weight), dense(bias), *out, *sizes, eps
    launcher.launch(launcher.kernels._group_forward, plan, *args, **constants)


def backward(
    launcher: _Launcher, out: Gradients, x: Tensor, grad: Tensor, weight: Tensor | None, statistics: Tensor
) -> None:
    plan, sizes, constants = _planned(launcher, launcher.tiles.group_backward, x, statistics.shape[1])
    (d_input, *gradients), shape = out, x.shape[:2]
    shares = [None if gradient is None else launcher.scratch(shape) for gradient in gradients]
    args = x.contiguous(), grad.contiguous(), dense(weight), statistics, d_input, *shares, *sizes
    launcher.launch(launcher.kernels._group_backward, plan, *args, **constants)
    if shapes := [shape for gradient in gradients if gradient is not None]:
        sums = [x for pair in zip(shares, gradients, strict=True) for x in (*pair, *shape)]
        plan = column_sums(launcher.profile, launcher.tiles.partials, *shapes)
        launcher.launch(launcher.kernels._sum_partials, plan, *sums, None, None, 0, 0)


def _planned(launcher: _Launcher, tile: plans.GroupTile, x: Tensor, groups: int) -> tuple[Any, ...]:
    count, rows, width = len(x) * groups, x.shape[1] // groups, x.shape[2:].numel()
    plan = plans.plan(launcher.profile, tile, count, rows, width)
    return plan, (count, groups, rows, width), {"STAGES": plan.stages, "VEC": layout.vector(width)}
