"""Launches the convolution's kernels, which see the batch's tokens end to end, cut into runs of adjacent tokens.

In backward, each group of runs writes an fp32 partial sum of the parameters' gradients. The partial sums are then added
in a fixed order.
"""

from typing import Any, cast

from torch import Tensor

from rooftile.ops.convolution import plans
from rooftile.ops.norm.launches import dense
from rooftile.ops.norm.plans import column_sums
from rooftile.runtime import layout
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import Plan

_Launcher = Launcher[plans.ConvolutionTiles]


def forward(
    launcher: _Launcher,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    silu: bool,
) -> None:
    kernels, tile, taps = launcher.kernels, launcher.tiles.walk, weight.shape[1]
    (plan, _, _), sizes = _planned(launcher, tile, x, taps, x.itemsize)
    (rows, vec), others = _in_place(x), (dense(weight), dense(bias), dense(positions), out, *sizes)
    if taps > plans.WINDOW:
        launcher.launch(kernels._long_sums, plan, *rows, None, 0, *others, taps, SILU=silu, VEC=vec)
    else:
        launcher.launch(kernels._convolve, plan, *rows, *others, **_walk(tile, plan, taps), SILU=silu, VEC=vec)


def backward(
    launcher: _Launcher,
    out: Gradients,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    silu: bool,
) -> None:
    kernels, tile, taps = launcher.kernels, launcher.tiles.walk_backward, weight.shape[1]
    (plan, _, groups), sizes = _planned(launcher, tile, x, taps, x.itemsize + grad.itemsize)
    (rows, vec), (d_input, *gradients) = _in_place(x, grad), out
    weight, bias, positions = weight.contiguous(), dense(bias), dense(positions)
    shapes = [(groups, 0 if gradient is None else gradient.numel()) for gradient in gradients]
    partials = [launcher.scratch(shape) if shape[1] else None for shape in shapes]
    if taps > plans.WINDOW:
        if silu:
            d_sums = launcher.scratch(x.shape)
            args = *rows, weight, bias, positions, d_sums, *sizes, taps
            launcher.launch(kernels._long_sums, plan, *args, SILU=True, VEC=vec)
            rows[2:] = d_sums, x.shape[2]
        args = *rows, weight, positions, d_input, *partials, *sizes, taps
        launcher.launch(kernels._long_gradients, plan, *args, VEC=vec)
    else:
        args = *rows, weight, bias, positions, d_input, *partials, *sizes
        launcher.launch(kernels._convolve_backward, plan, *args, **_walk(tile, plan, taps), SILU=silu, VEC=vec)
    if needed := [shape for shape in shapes if shape[1]]:
        sums = [arg for *pair, shape in zip(partials, gradients, shapes, strict=True) for arg in (*pair, *shape)]
        plan = column_sums(launcher.profile, launcher.tiles.partials, *needed)
        launcher.launch(kernels._sum_partials, plan, *sums, None, None, 0, 0)


def _planned(
    launcher: _Launcher, tile: plans.Walk, x: Tensor, taps: int, element_bytes: int
) -> tuple[plans.Runs, tuple[int, ...]]:
    """Return the plan for the runs, and the size arguments that every kernel takes."""
    batch, length, channels = x.shape
    if taps > plans.WINDOW:
        runs = plans.long_filter(launcher.profile, launcher.tiles.long_filter, batch * length, channels)
    else:
        runs = plans.walked(launcher.profile, tile, batch * length, channels, element_bytes)
    return runs, (batch * length, length, channels, runs.run, runs.groups)


def _walk(tile: plans.Walk, plan: Plan, taps: int) -> dict[str, Any]:
    return {"TAPS": taps, "UNROLL": tile.unroll, "STAGES": plan.stages}


def _in_place(*tensors: Tensor) -> tuple[list[Any], int]:
    """Like `layout.strided`, but pass each tensor itself and not a view, so that `tape.call` can cache the launch."""
    args, vec = cast(tuple[list[Any], int], layout.strided(*tensors))
    args[::2] = [x if x.data_ptr() == rows.data_ptr() else rows for x, rows in zip(tensors, args[::2], strict=True)]
    return args, vec
