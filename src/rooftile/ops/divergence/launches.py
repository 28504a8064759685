"""Launches the divergence's kernels. A program takes a whole row in forward, and one block of a row in backward."""

from typing import Any

from torch import Tensor

from rooftile.ops.divergence.plans import DivergenceTiles
from rooftile.ops.divergence.rows import DivergenceRows, DivergenceTargets
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher


def forward(
    launcher: Launcher[DivergenceTiles],
    out: DivergenceRows,
    student: Tensor,
    teacher: Tensor,
    targets: DivergenceTargets,
) -> None:
    """Fill `out`. With a sharded vocabulary, the sums cover only this rank's classes.

    In that case `out.stats` must already hold the softmax normalisers over all ranks.
    """
    at_once = targets.kind in ("forward", "reverse") and not targets.group
    tile = launcher.tiles.one_pass if at_once else launcher.tiles.two_passes
    plan = tiling.per_row(launcher.profile, tile, len(targets.kept), student.shape[-1])
    args = *_arguments(student, teacher, targets), *out, targets.kind, _vector(student, teacher)
    if at_once:
        launcher.launch(launcher.kernels._kls, plan, *args)
    else:
        launcher.launch(launcher.kernels._divergences, plan, *args, bool(targets.group))


def backward(
    launcher: Launcher[DivergenceTiles],
    out: Tensor,
    student: Tensor,
    teacher: Tensor,
    targets: DivergenceTargets,
    stats: Tensor,
    upstream: Tensor,
) -> None:
    rows, classes = len(targets.kept), student.shape[-1]
    plan, matrix = tiling.per_row(launcher.profile, launcher.tiles.one_pass, rows, classes), out.view(rows, classes)
    plan = plan._replace(programs=min(rows * tiling.ceil_div(classes, plan.block), launcher.profile.max_programs))
    args = *_arguments(student, teacher, targets), stats, upstream, layout.step(upstream), matrix, matrix.stride(0)
    launcher.launch(launcher.kernels._divergence_gradients, plan, *args, targets.kind, _vector(student, teacher, out))


def _arguments(student: Tensor, teacher: Tensor, targets: DivergenceTargets) -> list[Any]:
    """Return the leading arguments that all the kernels share."""
    kept, labels, of_student, of_teacher, _, temperature, alpha, _, _ = targets
    sides = student, *layout.rows_of(student), *of_student, teacher, *layout.rows_of(teacher), *of_teacher
    weights = [(1 - alpha) * share for share in targets.shares]
    return [*sides, kept, labels, len(kept), student.shape[-1], min(targets.shares), *weights, alpha, temperature]


def _vector(*tensors: Tensor) -> int:
    strides = [stride for x in tensors for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return layout.vector(tensors[0].shape[-1], *strides)
