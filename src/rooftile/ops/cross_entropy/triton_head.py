"""A head matmul whose epilogue takes the exponential, so that no separate pass touches the logits.

At small hidden sizes those passes cost a sixth of the three matmuls. Here the workspace gets exp(z - reference) for a
reference that is known beforehand: the label's logit. Up to a factor for each row, that is the logits' gradient, and
the factor goes into the small operands of the other two matmuls. bf16 has the range for this; fp16 has not.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.ops.cross_entropy.objective import Options, RowOutputs
from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch
from rooftile.tiles import triton as tiles

# In bits. A row with a logit this far above its label's is redone with that logit as its reference.
_HEADROOM = tl.constexpr(64.0)
_SETTLE_ROWS = 16


def fused_head(input: Tensor, linear_weight: Tensor, options: Options) -> Callable[..., Tensor] | None:
    """`_project`, if it suits these arguments and this device."""
    tile = profile_for(input.device).matmul
    if tile is None or input.dtype != torch.bfloat16 or not 0 < input.shape[-1] <= tile.max_depth:
        return None
    if options.label_smoothing or not all(map(_describable, (input, linear_weight))):
        return None
    return _project


def _describable(x: Tensor) -> bool:
    """Whether x, and any dense copy of its rows, has the 16-byte alignment that tensor descriptors need."""
    rows_align = x.shape[1] % 8 == 0 and x.stride(0) % 8 == 0 and x.stride(0) >= x.shape[1]
    return rows_align and x.stride(1) == 1 and x.data_ptr() % 16 == 0


def _project(
    hidden: Tensor,
    linear_weight: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    options: Options,
    out: RowOutputs,
    grad: Tensor | None,
) -> Tensor:
    """Fill `out`, and `grad` if given. Returns the row factors that make `grad` each row's loss's gradient."""
    # Some vendors' Tritons have none.
    from triton.tools.tensor_descriptor import TensorDescriptor

    device, (rows, depth), classes = hidden.device, hidden.shape, len(linear_weight)
    profile = profile_for(device)
    tile = profile.matmul
    assert tile is not None
    parts = tiling.ceil_div(classes, tile.cols)
    chosen, reference, factors = hidden.new_empty((3, rows), dtype=torch.float32).unbind()
    totals, peaks = hidden.new_empty((2, parts, rows), dtype=torch.float32)
    # Whether each of the two rounds has work. Almost always, the first settles every row.
    pending = hidden.new_empty(2, dtype=torch.int32)
    # The kernels hold logits in bits, so that the exponential needs no multiplication.
    scale = options.logit_scale * tiles.LOG2E.value
    cap = None if options.softcap is None else options.softcap * tiles.LOG2E.value

    launch(
        _label_logits, tiling.scan(profile, rows, depth), device,
        hidden, hidden.stride(0), linear_weight, linear_weight.stride(0), labels, rows, classes, depth, scale, cap,
        chosen, reference, pending,
    )  # fmt: skip
    descriptors = (
        TensorDescriptor.from_tensor(hidden, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(linear_weight, [tile.cols, tile.depth]),
        None if grad is None else TensorDescriptor.from_tensor(grad, [tile.rows, tile.cols]),
    )
    for attempt in (0, 1):
        launch(
            _exp_matmul, tiling.matmul(profile, tile, rows, classes), device,
            *descriptors, labels, reference, totals, peaks, pending, attempt, rows, classes, depth, scale, cap,
            ROWS=tile.rows, COLS=tile.cols, GROUP=tile.group,
        )  # fmt: skip
        launch(
            _settle, tiling.scan(profile, tiling.ceil_div(rows, _SETTLE_ROWS), parts * _SETTLE_ROWS), device,
            labels, weight, chosen, reference, totals, peaks, pending, attempt, rows, classes, parts,
            options.ignore_index, options.logit_scale, cap, out.losses, out.stats, factors,
            grad, layout.step(grad), ROWS=_SETTLE_ROWS, asserts=profile.asserts,
        )  # fmt: skip
    return factors


@triton.jit
def _transform(x: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is None:
        z = x * scale
    else:
        z = cap * tiles.tanh(x * (scale / cap))
    return z


@triton.jit
def _times_slope(value: tl.tensor, z: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through the cap that gave z."""
    if cap is not None:
        t = z * (1 / cap)
        value *= 1 - t * t
    return value


@triton.jit(do_not_specialize=["rows", "labels", "reference"])
def _label_logits(
    hidden: tl.tensor, stride: tl.tensor, head: tl.tensor, head_stride: tl.tensor, labels: tl.tensor, rows: tl.tensor,
    classes: tl.tensor, depth: tl.tensor, scale: tl.tensor, cap: tl.tensor, chosen: tl.tensor, reference: tl.tensor,
    pending: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) == 0:
        tl.store(pending + tl.arange(0, 2), 1 - tl.arange(0, 2))
    for row in range(tiles.program(), rows, tl.num_programs(0)):
        label = tl.load(labels + row)
        label = tl.where((label >= 0) & (label < classes), label, 0)
        dot = tl.zeros([BLOCK], tl.float32)
        for first in range(0, depth, BLOCK):
            cols = first + tl.arange(0, BLOCK)
            h = tiles.load_columns(hidden + tiles.row_start(None, stride, row), cols, 1, cols < depth)
            w = tiles.load_columns(head + label * head_stride, cols, 1, cols < depth)
            dot += tl.where(cols < depth, h * w, 0.0)
        logit = _transform(tl.sum(dot, 0), scale, cap)
        tl.store(chosen + row, logit)
        tl.store(reference + row, logit)


@triton.jit(do_not_specialize=["rows", "attempt", "labels", "reference", "peaks"])
def _exp_matmul(
    hidden: tl.tensor, head: tl.tensor, grad: tl.tensor, labels: tl.tensor, reference: tl.tensor, totals: tl.tensor,
    peaks: tl.tensor, pending: tl.tensor, attempt: tl.tensor, rows: tl.tensor, classes: tl.tensor, depth: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For every class but the label: store 2^(logit - reference), with each tile's sum and largest exponent."""
    row_tiles, col_tiles = tl.cdiv(rows, ROWS), tl.cdiv(classes, COLS)
    count = row_tiles * col_tiles * tl.load(pending + attempt)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        i, j = tl.swizzle2d(tile // col_tiles, tile % col_tiles, row_tiles, col_tiles, GROUP)
        z = tl.zeros([ROWS, COLS], tl.float32)
        for k in range(0, tl.cdiv(depth, BLOCK)):
            z = tl.dot(hidden.load([i * ROWS, k * BLOCK]), head.load([j * COLS, k * BLOCK]).T, z)

        row = i * ROWS + tl.arange(0, ROWS)
        label = tl.load(labels + row, mask=row < rows).to(tl.int32)
        base = tl.load(reference + row, mask=row < rows)
        z = _transform(z, scale, cap)
        lanes = tl.arange(0, COLS)[None, :]
        other = (lanes < classes - j * COLS) & (lanes != (label - j * COLS)[:, None])
        exponent = tl.where(other, z - base[:, None], tiles.NEG_INF)
        part = j.to(tl.int64) * rows + row
        tl.store(peaks + part, tl.max(exponent, 1), mask=row < rows)
        e = tl.exp2(exponent)
        tl.store(totals + part, tl.sum(e, 1), mask=row < rows)
        if grad is not None:
            grad.store([i * ROWS, j * COLS], _times_slope(e, z, cap).to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows", "attempt", "labels", "reference", "peaks", "losses", "stats", "factors"])
def _settle(
    labels: tl.tensor, weight: tl.tensor, chosen: tl.tensor, reference: tl.tensor, totals: tl.tensor, peaks: tl.tensor,
    pending: tl.tensor, attempt: tl.tensor, rows: tl.tensor, classes: tl.tensor, parts: tl.tensor,
    ignore_index: tl.tensor, logit_scale: tl.tensor, cap: tl.tensor, losses: tl.tensor, stats: tl.tensor,
    factors: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the tiles' sums, write each row's results and its label's gradient, and ask to redo rows that overflow."""
    PARTS: tl.constexpr = BLOCK // ROWS
    for block in range(tiles.program(), tl.cdiv(rows, ROWS) * tl.load(pending + attempt), tl.num_programs(0)):
        row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = row < rows
        sums = tl.zeros([PARTS, ROWS], tl.float32)
        tops = tl.full([PARTS, ROWS], tiles.NEG_INF, tl.float32)
        for first in range(0, parts, PARTS):
            part = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None]
            at, mask = part * rows + row[None, :], (part < parts) & inside[None, :]
            sums += tl.load(totals + at, mask=mask, other=0.0)
            tops = tl.maximum(tops, tl.load(peaks + at, mask=mask, other=tiles.NEG_INF))
        others, top = tl.sum(sums, 0), tl.max(tops, 0)

        label = tl.load(labels + row, mask=inside, other=0)
        kept = inside & (label != ignore_index)
        valid = kept & (label >= 0) & (label < classes)
        tl.device_assert(valid | ~kept, "target must be in [0, classes) or equal ignore_index")
        base, logit = tl.load(reference + row, mask=inside), tl.load(chosen + row, mask=inside)
        lead = base - logit
        total = others + tl.exp2(-lead)
        log_total = tl.log(total)
        w = tl.where(valid, 1.0 if weight is None else tl.load(weight + label, mask=valid), float("nan"))
        tl.store(losses + row, tl.where(kept, w * (lead / tiles.LOG2E + log_total), 0.0), mask=inside)
        tl.store(stats + 2 * row, tl.where(kept, base / tiles.LOG2E, 0.0), mask=inside)
        tl.store(stats + 2 * row + 1, tl.where(kept, log_total, 0.0), mask=inside)
        if grad is not None:
            entry = _times_slope(-others, logit, cap)
            rounded = entry.to(tl.bfloat16)
            tl.store(grad + row * grad_stride + label, rounded, mask=valid)
            # The label's entry is the largest, so the factor undoes its rounding.
            exact = tl.where(entry < -1e-30, entry / rounded.to(tl.float32), 1.0)
            tl.store(factors + row, tl.where(kept, w * logit_scale * exact / total, 0.0), mask=inside)

        redo = tiles.only_if(attempt == 0, valid & (top > _HEADROOM))
        # Other threads may still be reading the reference.
        tl.debug_barrier()
        tl.store(reference + row, base + top, mask=redo)
        tl.store(pending + 1 + tl.zeros_like(row), 1, mask=redo)
