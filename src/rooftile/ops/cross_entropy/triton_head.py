"""The Triton kernels of `exp_matmul`."""

import triton
import triton.language as tl

from rooftile.ops.cross_entropy.triton import _times_slope
from rooftile.tiles import triton as tiles

# A row with a logit this far above its label's, in base 2, is redone with that logit as its reference.
_HEADROOM = tl.constexpr(64.0)


@triton.jit
def _transform(x: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is None:
        z = x * scale
    else:
        z = cap * tiles.tanh(x * (scale / cap))
    return z


@triton.jit(do_not_specialize=["rows", "labels", "reference"])
def _label_logits(
    hidden: tl.tensor, stride: tl.tensor, head: tl.tensor, head_stride: tl.tensor, labels: tl.tensor, rows: tl.tensor,
    classes: tl.tensor, depth: tl.tensor, scale: tl.tensor, cap: tl.tensor, chosen: tl.tensor, reference: tl.tensor,
    pending: tl.tensor, BLOCK: tl.constexpr,
) -> None:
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
) -> None:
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
) -> None:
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
