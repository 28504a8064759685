"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.runtime import tiling
from rooftile.tiles import triton as tiles

_MAX_PARTS = tl.constexpr(tiling.MAX_PARTS)


@triton.jit
def _term(y: tl.tensor, g: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """What backward sums over a line."""
    return g if LOG else g * y


@triton.jit
def _result(x: tl.tensor, g: tl.tensor, peak: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    if g is None:
        result = x - peak - tl.log(total) if LOG else tiles.exp(x - peak) * (1 / total)
    else:
        result = g - tiles.exp(x) * total if LOG else x * (g - total)
    return result


@triton.jit(do_not_specialize=["x_stride", "grad_stride", "rows", "width"])
def _rows(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, LOG: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rows that fit a tile, read once."""
    for step in range(tiles.program(), tiles.tile_count(rows, 1, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(step, 0, rows, width, ROWS, BLOCK, VEC)
        if grad is None:
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC, tiles.NEG_INF)
            peak = tl.max(v, 1)[:, None]
            result = _result(v, None, peak, tl.sum(tiles.exp(v - peak), 1)[:, None], LOG)
        else:
            v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
            result = _result(v, g, None, tl.sum(_term(v, g, LOG), 1)[:, None], LOG)
        tiles.store_tile(out, width, row, cols, mask, VEC, result)


@triton.jit
def _reduce(
    x: tl.tensor, at: tl.tensor, grad: tl.tensor, grad_at: tl.tensor, lanes: tl.tensor, length: tl.tensor,
    limit: tl.tensor, LOG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The statistics of the columns below `limit` that `lanes` covers as it steps through `length`."""
    LANES: tl.constexpr = lanes.shape[0]
    GROUP: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    peak, total = tiles.softmax_start(LANES, GROUP)
    for first in range(0, length, LANES):
        cols = first + lanes
        mask = cols < limit
        v = tl.load(x + at + cols, mask=mask, eviction_policy="evict_last").to(tl.float32)
        if grad is None:
            peak, total = tiles.softmax_update(peak, total, tl.where(mask, v, tiles.NEG_INF))
        else:
            g = tl.load(grad + grad_at + cols, mask=mask, eviction_policy="evict_last").to(tl.float32)
            total += tl.sum(tl.reshape(tl.where(mask, _term(v, g, LOG), 0.0), [LANES // GROUP, GROUP]), 1)
    # In backward every peak stays at its start, and this is a plain sum.
    return tiles.softmax_finish(peak, total)


@triton.jit
def _apply(
    x: tl.tensor, at: tl.tensor, grad: tl.tensor, grad_at: tl.tensor, out: tl.tensor, mask: tl.tensor, peak: tl.tensor,
    total: tl.tensor, LOG: tl.constexpr,
) -> None:  # fmt: skip
    """The second and last read of some elements."""
    v, g = tl.load(x + at, mask=mask, eviction_policy="evict_first").to(tl.float32), None
    if grad is not None:
        g = tl.load(grad + grad_at, mask=mask, eviction_policy="evict_first").to(tl.float32)
    tl.store(out, _result(v, g, peak, total, LOG), mask=mask, eviction_policy="evict_first")


@triton.jit
def _combine(partials: tl.tensor, part: tl.tensor, parts: tl.tensor, LINES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each part leaves the peaks of `LINES` lines, and then their totals."""
    peak = tl.where(part < parts, tl.load(partials + 2 * part * LINES, mask=part < parts), tiles.LOWEST)
    total = tl.where(part < parts, tl.load(partials + (2 * part + 1) * LINES, mask=part < parts), 0.0)
    return tiles.softmax_finish(peak, total)


@triton.jit(do_not_specialize=["rows"])
def _long_rows(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, partials: tl.tensor, parts: tl.tensor, span: tl.tensor, LOG: tl.constexpr, PHASE: tl.constexpr,
    IN_STEP: tl.constexpr, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rows read twice, the second time backwards, so as to begin with what the cache still holds."""
    for task in range(tiles.program(), rows.to(tl.int64) * parts, tl.num_programs(0)):
        row, part = tl.cast(task, tl.int64) // parts, tl.cast(task, tl.int64) % parts
        head, length = 0, width
        if RAGGED:
            head, length, edges = tiles.split_row(row * width, width)
            # The first part takes the edges.
            edge_limit = tl.where(part == 0, width, 0)
        count = tiles.aligned(tl.minimum(length - part * span, span).to(tl.int32))
        first = head + part * span
        at, grad_at, out_at = row * x_stride + first, row * grad_stride + first, tiles.aligned(row * width + first)
        if IN_STEP:
            at, grad_at = tiles.aligned(at), tiles.aligned(grad_at)

        if PHASE == "apply":
            peak, total = _combine(partials + 2 * row * parts, tl.arange(0, _MAX_PARTS), parts, 1)
        else:
            peak, total = _reduce(x, at, grad, grad_at, tl.arange(0, BLOCK), count, count, LOG)
            if RAGGED:
                edge_peak, edge_total = _reduce(x, row * x_stride, grad, row * grad_stride, edges, 1, edge_limit, LOG)
                peak, total = tiles.softmax_join(peak, total, edge_peak, edge_total)
        if PHASE == "reduce":
            tl.store(partials + 2 * task, peak)
            tl.store(partials + 2 * task + 1, total)
        else:
            blocks = tl.cdiv(count, BLOCK)
            for block in range(0, blocks):
                cols = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
                _apply(x, at + cols, grad, grad_at + cols, out + out_at + cols, cols < count, peak, total, LOG)
            if RAGGED:
                _apply(
                    x, row * x_stride + edges, grad, row * grad_stride + edges, out + row * width + edges,
                    edges < edge_limit, peak, total, LOG,
                )  # fmt: skip


@triton.jit(do_not_specialize=["x_outer", "x_stride", "grad_outer", "grad_stride", "outer", "width", "inner"])
def _strips(
    x: tl.tensor, x_outer: tl.tensor, x_stride: tl.tensor, x_inner: tl.tensor, grad: tl.tensor, grad_outer: tl.tensor,
    grad_stride: tl.tensor, grad_inner: tl.tensor, out: tl.tensor, outer: tl.tensor, width: tl.tensor, inner: tl.tensor,
    partials: tl.tensor, parts: tl.tensor, span: tl.tensor, LOG: tl.constexpr, PHASE: tl.constexpr, VEC: tl.constexpr,
    SLABS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A middle dimension, reduced where it lies: a program walks down a strip of adjacent lines, and back up.

    A thread makes one load in each of a tile's `SLABS`, at the same place, so threads meet only after the loop.
    """
    strips = tl.cdiv(tl.cast(inner, tl.int64), BLOCK)
    tasks = outer * strips * parts
    for turn in range(tiles.program(), tasks, tl.num_programs(0)):
        # The cache still holds what the first phase read last.
        task = tasks - 1 - turn if PHASE == "apply" else turn
        stack, strip, part = task // strips // parts, task % strips, task // strips % parts
        first, stop = part * span // ROWS, tl.cdiv(tl.minimum((part + 1) * span, width), ROWS)
        start, grad_start = stack * (x_outer // VEC * VEC), stack * (grad_outer // VEC * VEC)
        down, grad_down = x_stride // VEC * VEC, grad_stride // VEC * VEC
        slots = 2 * parts * (stack * strips + strip) * BLOCK + tl.arange(0, BLOCK)

        if PHASE == "apply":
            peak, total = tiles.softmax_start(BLOCK, 1)
            for group in range(0, parts, ROWS // SLABS):
                some = group + tl.arange(0, ROWS // SLABS)[:, None]
                more_peak, more_total = _combine(partials + slots[None, :], some, parts, BLOCK)
                peak, total = tiles.softmax_join(peak, total, more_peak, more_total)
        else:
            peaks = tl.full([ROWS // SLABS, BLOCK], tiles.LOWEST, tl.float32)
            totals = tl.zeros([ROWS // SLABS, BLOCK], tl.float32)
            for step in range(first, stop):
                row, cols, mask = tiles.place(step, strip, width, inner, ROWS, BLOCK, VEC)
                v = tl.load(x + start + row * down + cols * x_inner, mask=mask, eviction_policy="evict_last")
                if grad is None:
                    z = tl.reshape(tl.where(mask, v.to(tl.float32), tiles.NEG_INF), [SLABS, ROWS // SLABS, BLOCK])
                    higher = tl.maximum(peaks, tl.max(z, 0))
                    peaks, totals = higher, totals * tiles.exp(peaks - higher) + tl.sum(tiles.exp(z - higher[None]), 0)
                else:
                    at = grad_start + row * grad_down + cols * grad_inner
                    g = tl.load(grad + at, mask=mask, eviction_policy="evict_last")
                    terms = tl.where(mask, _term(v.to(tl.float32), g.to(tl.float32), LOG), 0.0)
                    totals += tl.sum(tl.reshape(terms, [SLABS, ROWS // SLABS, BLOCK]), 0)
            peak, total = tiles.softmax_finish(peaks, totals)
        if PHASE == "reduce":
            tl.store(partials + slots + 2 * part * BLOCK, peak)
            tl.store(partials + slots + (2 * part + 1) * BLOCK, total)
        else:
            for step in range(first, stop):
                row, cols, mask = tiles.place(first + stop - 1 - step, strip, width, inner, ROWS, BLOCK, VEC)
                _apply(
                    x, start + row * down + cols * x_inner, grad, grad_start + row * grad_down + cols * grad_inner,
                    out + (stack * width + row) * (inner // VEC * VEC) + cols, mask, peak[None, :], total[None, :], LOG,
                )  # fmt: skip
