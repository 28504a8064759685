"""Launches the softmax kernels. A line is the set of elements that one softmax runs over.

Forward and backward both reduce a line and then map it, so each kernel does both: in forward `grad` is None, and in
backward `x` is the saved output.

A line that is too long for one program is cut into parts. Its kernel then runs twice: a "reduce" phase writes each
part's statistics, and an "apply" phase combines them. Alternatively, a "team" of programs does both in one launch,
while the line is in L2: each increments a counter and waits for the others. Nothing guarantees that the others are
running, so a program that has waited too long reduces their parts itself, with bitwise identical results.
On Hopper, the teams of `runtime/teams.py` take most long rows instead.
"""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rooftile.ops.softmax import plans
from rooftile.runtime import layout, teams, tiling
from rooftile.runtime.launch import Launcher


def forward(launcher: Launcher[plans.SoftmaxTiles], out: Tensor, input: Tensor, dim: int, log: bool) -> None:
    backward(launcher, out, input, None, dim, log)


def backward(
    launcher: Launcher[plans.SoftmaxTiles], out: Tensor, x: Tensor, grad: Tensor | None, dim: int, log: bool
) -> None:
    if not x.numel():
        return
    profile, tiles, kernels, shape = launcher.profile, launcher.tiles, launcher.kernels, x.shape or (1,)
    outer, width, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    lines = (outer, width) if inner == 1 else (outer, width, inner)
    x, grad = x.reshape(lines), None if grad is None else grad.reshape(lines)
    element_bytes = x.itemsize + (0 if grad is None else grad.itemsize)
    if inner > 1:
        plan, span, team = plans.strips(profile, tiles, outer, width, inner, element_bytes)
        strides, grad_strides = x.stride(), (0, 0, 0) if grad is None else grad.stride()
        adjacent = strides[2] == 1 and (grad is None or grad_strides[2] == 1)
        kernel, args = kernels._strips, [x, *strides, grad, *grad_strides, out, outer, width, inner]
        constants: dict[str, Any] = {
            "SLABS": min(plan.rows, max(1, plan.rows * plan.block // (256 * plan.warps))),
            "VEC": layout.vector(inner, *strides[:2], *grad_strides[:2]) if adjacent else 1,
        }
        size = outer * tiling.round_up(inner, plan.block)
    else:
        operands, vec = layout.strided(x, grad)
        dense = x.is_contiguous() and (grad is None or grad.is_contiguous())
        if vec < 8 and dense and (ragged := plans.ragged_rows(profile, tiles, outer, width)):
            launcher.launch(kernels._ragged_rows, ragged, x, grad, out, outer, width, LOG=log)
            return
        # Any other rows that are not 16-byte aligned get wide loads only from the kernel that reads them twice.
        tile = tiles.softmax if vec == 8 else tiles.unaligned
        if width <= tile.widest:
            plan = tiling.whole_rows(profile, tile, outer, width)
            live = tiling.live_lanes(profile, plan, width, vec)
            launcher.launch(kernels._rows, plan, *operands, out, outer, width, LOG=log, VEC=vec, LIVE=live)
            return
        in_step = all(layout.in_step(t, out.view(lines)) for t in operands[::2] if isinstance(t, Tensor))
        constants = {"RAGGED": width % layout.ALIGN != 0}
        if in_step and (held := teams.plan(profile, tiles.held, outer, width, element_bytes)):
            kernels = import_module("rooftile.ops.softmax.triton_held")
            teams.launch(launcher, kernels._held_rows, held, *operands, out, width, LOG=log, **constants)
            return
        plan, span, team = plans.long_rows(profile, tiles, outer, width, element_bytes)
        kernel, args, size = kernels._long_rows, [*operands, out, outer, width], outer
        constants["IN_STEP"] = in_step
    parts = tiling.ceil_div(width, span)
    partials = x.new_empty((size, parts, 2), dtype=torch.float32) if parts > 1 else None
    arrivals = x.new_zeros(plan.programs // parts, dtype=torch.int32) if team else None
    args += partials, parts, span, arrivals, tiles.patience
    for phase in ("team",) if team else ("reduce", "apply") if parts > 1 else ("whole",):
        launcher.launch(kernel, plan, *args, LOG=log, PHASE=phase, **constants)
