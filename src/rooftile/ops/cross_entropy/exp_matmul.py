"""A head matmul whose epilogue takes the exponential, so that no separate pass touches the logits.

At small hidden sizes separate passes cost a sixth as much as the three matmuls. Here the workspace gets
exp(z - reference), where the reference is known beforehand: the label's logit. Up to a factor for each row, that is the
logits' gradient. The factor goes into the small operands of the other two matmuls. bf16 has the range; fp16 has not.
"""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.rows import Extras, LossRows, LossTargets, allocate_rows, check_labels
from rooftile.ops.head.projection import Chunk, HeadProjection
from rooftile.runtime import hopper, layout, tiling
from rooftile.runtime.launch import Launcher

_SETTLE_ROWS = 16


def serves(projection: HeadProjection) -> bool:
    input, weight, backend = projection.layer.input, projection.weight, projection.settings.backend
    if projection.is_small or projection.bias is not None or projection.expansion is not None:
        return False
    if backend == "torch" or projection.settings.fp8_scaling or not input.dtype == weight.dtype == torch.bfloat16:
        return False
    launcher = dispatch.CROSS_ENTROPY.launcher(backend, input.device)
    tile = launcher.tiles.matmul if launcher.profile.descriptors else None
    return tile is not None and 0 < input.shape[1] <= tile.max_depth and _describable(input) and _describable(weight)


def _describable(x: Tensor) -> bool:
    """Whether x, and any dense copy of its rows, has the 16-byte alignment that tensor descriptors need."""
    rows_align = x.shape[1] % 8 == 0 and x.stride(0) % 8 == 0 and x.stride(0) >= x.shape[1]
    return rows_align and x.stride(1) == 1 and x.data_ptr() % 16 == 0


def project(chunk: Chunk, targets: LossTargets) -> LossRows:
    """Score the chunk. If backward follows, the workspace times `chunk.row_factors` is each row's loss's gradient."""
    hidden, head, (labels, weight, options) = chunk.hidden, chunk.projection.weight, targets
    (rows, depth), classes = hidden.shape, len(head)
    launcher = dispatch.CROSS_ENTROPY.launcher("triton", hidden.device)
    kernels = import_module("rooftile.ops.cross_entropy.triton_head")
    profile, scan, tile = launcher.profile, launcher.tiles.scan, launcher.tiles.matmul
    assert tile is not None
    check_labels(targets, classes, profile.asserts)

    multiply, cols = (_in_gluon, hopper.COLS) if hopper.runs_on(launcher) else (_in_triton, tile.cols)
    out, parts = allocate_rows(hidden, rows, Extras()), tiling.ceil_div(classes, cols)
    grad = chunk.projection.workspace(rows) if chunk.backward_follows else None
    chosen, reference, chunk.row_factors = hidden.new_empty((3, rows), dtype=torch.float32).unbind()
    totals, peaks = hidden.new_empty((2, parts, rows), dtype=torch.float32)
    # Whether each of the two rounds has work. Almost always, the first settles every row.
    pending = hidden.new_empty(2, dtype=torch.int32)
    # The kernels hold logits in base 2, so that the exponential needs no multiplication.
    scale, cap = (x and x * math.log2(math.e) for x in (options.logit_scale, options.softcap))

    inputs = hidden, hidden.stride(0), head, head.stride(0), labels, rows, classes, depth, scale, cap
    plan = tiling.per_row(profile, scan, rows, depth)
    launcher.launch(kernels._label_logits, plan, *inputs, chosen, reference, pending)
    settle = tiling.per_row(profile, scan, tiling.ceil_div(rows, _SETTLE_ROWS), parts * _SETTLE_ROWS)
    results = options.ignore_index, options.logit_scale, cap, *out[:2], chunk.row_factors, grad, layout.step(grad)
    for attempt in 0, 1:
        state = reference, totals, peaks, pending, attempt
        multiply(launcher, hidden, head, grad, (labels, *state), scale, cap)
        operands = labels, weight, chosen, *state, rows, classes, parts, *results
        launcher.launch(kernels._settle, settle, *operands, ROWS=_SETTLE_ROWS, asserts=profile.asserts)
    return out


def _in_gluon(
    launcher: Launcher[Any], hidden: Tensor, head: Tensor, grad: Tensor | None, state: Any, *rest: Any
) -> None:
    kernels = import_module("rooftile.ops.cross_entropy.gluon")
    tiles = tiling.ceil_div(len(hidden), hopper.ROWS) * tiling.ceil_div(len(head), hopper.COLS)
    descriptors = hopper.described(hidden), hopper.described(head, hopper.COLS), hopper.described(grad)
    launcher.launch(kernels._exp_products, hopper.plan(launcher, tiles), *descriptors, *state, *rest)


def _in_triton(
    launcher: Launcher[Any], hidden: Tensor, head: Tensor, grad: Tensor | None, state: Any, *rest: Any
) -> None:
    # Some vendors' builds of Triton lack this module.
    from triton.tools.tensor_descriptor import TensorDescriptor

    kernels = import_module("rooftile.ops.cross_entropy.triton_head")
    tile, profile = launcher.tiles.matmul, launcher.profile
    descriptors = (
        TensorDescriptor.from_tensor(hidden, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(head, [tile.cols, tile.depth]),
        None if grad is None else TensorDescriptor.from_tensor(grad, [tile.rows, tile.cols]),
    )
    # A program per core works through the output tiles.
    tiles = tiling.ceil_div(len(hidden), tile.rows) * tiling.ceil_div(len(head), tile.cols)
    plan = tiling.Plan(min(tiles, profile.cores, profile.max_programs), tile.depth, tile.warps, tile.stages, tile.rows)
    args = *descriptors, *state, len(hidden), *head.shape, *rest
    launcher.launch(kernels._exp_matmul, plan, *args, COLS=tile.cols, GROUP=tile.group)
