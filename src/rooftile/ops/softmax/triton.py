"""The Triton kernels."""

import triton
import triton.language as tl

from rooftile.ops.softmax import plans
from rooftile.tiles import triton as tiles

_MAX_PARTS = tl.constexpr(plans.MAX_PARTS)


@triton.jit
def _term(y: tl.tensor, g: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """Return the terms that backward sums over a line."""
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
    width: tl.tensor, LOG: tl.constexpr, VEC: tl.constexpr, LIVE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Handle rows that fit in a tile, reading each once."""
    width = tiles.bounded(width, LIVE)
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


@triton.jit(do_not_specialize=["rows", "width"])
def _ragged_rows(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, rows: tl.tensor, width: tl.tensor, LOG: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Like `_rows`, but for contiguous, unaligned rows: the aligned body gets wide loads, and the ends their own.

    A program takes one tile, since a loop would nearly double its registers.
    """
    FILL: tl.constexpr = tiles.NEG_INF if grad is None else 0.0
    row = tiles.program() * ROWS + tl.arange(0, ROWS)[:, None]
    cols, lanes, head = tl.arange(0, BLOCK)[None, :], tl.arange(0, 16)[None, :], (-row * width & 7).to(tl.int32)
    length = (width - head) // 8 * 8
    edges = tl.where(lanes < head, lanes, lanes + length)
    body, in_body = (row * width + head) // 8 * 8 + cols, (row < rows) & (cols < length)
    ends, in_ends = row * width + edges, (row < rows) & (edges < width)
    v, end_v = tl.load(x + body, in_body, FILL).to(tl.float32), tl.load(x + ends, in_ends, FILL).to(tl.float32)
    if grad is None:
        g, end_g, peak = None, None, tl.maximum(tl.max(v, 1), tl.max(end_v, 1))[:, None]
        total = tl.sum(tiles.exp(v - peak), 1) + tl.sum(tiles.exp(end_v - peak), 1)
    else:
        g, end_g = tl.load(grad + body, in_body, 0.0).to(tl.float32), tl.load(grad + ends, in_ends, 0.0).to(tl.float32)
        peak, total = None, tl.sum(_term(v, g, LOG), 1) + tl.sum(_term(end_v, end_g, LOG), 1)
    tl.store(out + body, _result(v, g, peak, total[:, None], LOG), in_body)
    tl.store(out + ends, _result(end_v, end_g, peak, total[:, None], LOG), in_ends)


@triton.jit
def _reduce(
    x: tl.tensor, at: tl.tensor, grad: tl.tensor, grad_at: tl.tensor, lanes: tl.tensor, length: tl.tensor,
    limit: tl.tensor, LOG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum and sum over the columns below `limit` that `lanes` covers as it steps through `length`."""
    LANES: tl.constexpr = lanes.shape[0]
    GROUP: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    peak, total = tiles.softmax_start(LANES, GROUP)
    for first in range(0, length, LANES):
        cols = first + lanes
        mask = cols < limit
        v = tl.load(x + at + cols, mask=mask, eviction_policy="evict_last").to(tl.float32)
        if grad is None:
            groups = tl.reshape(tl.where(mask, v, tiles.NEG_INF), [LANES // GROUP, GROUP])
            peak, total = tiles.softmax_update(peak, total, groups, 1)
        else:
            g = tl.load(grad + grad_at + cols, mask=mask, eviction_policy="evict_last").to(tl.float32)
            total += tl.sum(tl.reshape(tl.where(mask, _term(v, g, LOG), 0.0), [LANES // GROUP, GROUP]), 1)
    # In backward every maximum keeps its initial value, so this is a plain sum.
    return tiles.softmax_finish(peak, total)


@triton.jit
def _apply(
    x: tl.tensor, at: tl.tensor, grad: tl.tensor, grad_at: tl.tensor, out: tl.tensor, mask: tl.tensor, peak: tl.tensor,
    total: tl.tensor, LOG: tl.constexpr,
) -> None:
    """Read some elements for the second and last time, and write their results."""
    v, g = tl.load(x + at, mask=mask, eviction_policy="evict_first").to(tl.float32), None
    if grad is not None:
        g = tl.load(grad + grad_at, mask=mask, eviction_policy="evict_first").to(tl.float32)
    tl.store(out, _result(v, g, peak, total, LOG), mask=mask, eviction_policy="evict_first")


@triton.jit
def _combine(partials: tl.tensor, part: tl.tensor, parts: tl.tensor, LINES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Combine the parts' statistics. Each part has stored the maxima of `LINES` lines, followed by their sums."""
    at, mask = partials + 2 * part * LINES, part < parts
    peak, total = tl.load(at, mask=mask), tl.load(at + LINES, mask=mask)
    return tiles.softmax_finish(tl.where(mask, peak, tiles.LOWEST), tl.where(mask, total, 0.0))


@triton.jit
def _meet(arrivals: tl.tensor, parts: tl.tensor, patience: tl.tensor) -> tl.tensor:
    """Publish this program's statistics, and wait for the rest of its team.

    Return how many parts it must reduce: 1, or all of them if the wait timed out.
    """
    tl.debug_barrier()
    arrived, polls = tl.atomic_add(arrivals, 1) + 1, 0
    while (arrived < parts) & (polls < patience):
        arrived, polls = tl.atomic_add(arrivals, 0, sem="acquire"), polls + 1
    return tl.where(arrived < parts, parts, 1).to(tl.int32)


@triton.jit
def _body(
    row: tl.tensor, part: tl.tensor, x_stride: tl.tensor, grad_stride: tl.tensor, width: tl.tensor, span: tl.tensor,
    IN_STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the offsets of a part's aligned columns in `x`, the gradient and the output, and their count."""
    head, length = 0, width
    if RAGGED:
        head, length, _ = tiles.split_row(row * width, width)
    first = head + part * span
    at, grad_at = row * x_stride + first, row * grad_stride + first
    if IN_STEP:
        at, grad_at = tiles.aligned(at), tiles.aligned(grad_at)
    count = tiles.aligned(tl.minimum(length - part * span, span).to(tl.int32))
    return at, grad_at, tiles.aligned(row * width + first), count


@triton.jit
def _reduce_part(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, row: tl.tensor, part: tl.tensor,
    width: tl.tensor, span: tl.tensor, LOG: tl.constexpr, IN_STEP: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum and sum of one part of a row. The first part also covers the row's unaligned ends."""
    at, grad_at, _, count = _body(row, part, x_stride, grad_stride, width, span, IN_STEP, RAGGED)
    peak, total = _reduce(x, at, grad, grad_at, tl.arange(0, BLOCK), count, count, LOG)
    if RAGGED:
        edges, limit = tiles.split_row(row * width, width)[2], tl.where(part == 0, width, 0)
        edge_peak, edge_total = _reduce(x, row * x_stride, grad, row * grad_stride, edges, 1, limit, LOG)
        peak, total = tiles.softmax_join(peak, total, edge_peak, edge_total)
    return peak, total


@triton.jit(do_not_specialize=["rows", "patience"])
def _long_rows(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, out: tl.tensor, rows: tl.tensor,
    width: tl.tensor, partials: tl.tensor, parts: tl.tensor, span: tl.tensor, arrivals: tl.tensor, patience: tl.tensor,
    LOG: tl.constexpr, PHASE: tl.constexpr, IN_STEP: tl.constexpr, RAGGED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Handle long rows by reading them twice. The second read goes backwards, to begin with what is still cached."""
    for task in range(tiles.program(), rows.to(tl.int64) * parts, tl.num_programs(0)):
        row, part = tl.cast(task, tl.int64) // parts, tl.cast(task, tl.int64) % parts
        if PHASE == "whole":
            peak, total = _reduce_part(
                x, x_stride, grad, grad_stride, row, part, width, span, LOG, IN_STEP, RAGGED, BLOCK
            )
        elif PHASE != "apply":
            other, done, due = part, 0, 1
            while done < due:
                own_peak, own_total = _reduce_part(
                    x, x_stride, grad, grad_stride, row, other, width, span, LOG, IN_STEP, RAGGED, BLOCK
                )
                tl.store(partials + 2 * (row * parts + other), own_peak)
                tl.store(partials + 2 * (row * parts + other) + 1, own_total)
                if PHASE == "team":
                    if done == 0:
                        due = _meet(arrivals + row, parts, patience)
                    tl.debug_barrier()
                other, done = tl.where(other == 0, parts, other) - 1, done + 1
        if PHASE != "reduce":
            if PHASE != "whole":
                peak, total = _combine(partials + 2 * row * parts, tl.arange(0, _MAX_PARTS), parts, 1)
            at, grad_at, out_at, count = _body(row, part, x_stride, grad_stride, width, span, IN_STEP, RAGGED)
            blocks = tl.cdiv(count, BLOCK)
            for block in range(0, blocks):
                cols = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
                _apply(x, at + cols, grad, grad_at + cols, out + out_at + cols, cols < count, peak, total, LOG)
            if RAGGED:
                edges = tiles.split_row(row * width, width)[2]
                _apply(
                    x, row * x_stride + edges, grad, row * grad_stride + edges, out + row * width + edges,
                    edges < tl.where(part == 0, width, 0), peak, total, LOG,
                )


@triton.jit
def _reduce_strip(
    x: tl.tensor, down: tl.tensor, across: tl.tensor, grad: tl.tensor, grad_start: tl.tensor, grad_down: tl.tensor,
    grad_across: tl.tensor, strip: tl.tensor, part: tl.tensor, span: tl.tensor, width: tl.tensor, inner: tl.tensor,
    LOG: tl.constexpr, VEC: tl.constexpr, SLABS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum and sum of each line in one part of a strip.

    A thread loads the same place in each of a tile's `SLABS`, so threads synchronise only after the loop.
    """
    peaks = tl.full([ROWS // SLABS, BLOCK], tiles.LOWEST, tl.float32)
    totals = tl.zeros([ROWS // SLABS, BLOCK], tl.float32)
    for step in range(part * span // ROWS, tl.cdiv(tl.minimum((part + 1) * span, width), ROWS)):
        row, cols, mask = tiles.place(step, strip, width, inner, ROWS, BLOCK, VEC)
        v = tl.load(x + row * down + cols * across, mask=mask, eviction_policy="evict_last").to(tl.float32)
        if grad is None:
            z = tl.reshape(tl.where(mask, v, tiles.NEG_INF), [SLABS, ROWS // SLABS, BLOCK])
            peaks, totals = tiles.softmax_update(peaks, totals, z, 0)
        else:
            at = grad_start + row * grad_down + cols * grad_across
            g = tl.load(grad + at, mask=mask, eviction_policy="evict_last").to(tl.float32)
            totals += tl.sum(tl.reshape(tl.where(mask, _term(v, g, LOG), 0.0), [SLABS, ROWS // SLABS, BLOCK]), 0)
    return tiles.softmax_finish(peaks, totals)


@triton.jit(
    do_not_specialize=["x_outer", "x_stride", "grad_outer", "grad_stride", "outer", "width", "inner", "patience"]
)
def _strips(
    x: tl.tensor, x_outer: tl.tensor, x_stride: tl.tensor, x_inner: tl.tensor, grad: tl.tensor, grad_outer: tl.tensor,
    grad_stride: tl.tensor, grad_inner: tl.tensor, out: tl.tensor, outer: tl.tensor, width: tl.tensor, inner: tl.tensor,
    partials: tl.tensor, parts: tl.tensor, span: tl.tensor, arrivals: tl.tensor, patience: tl.tensor, LOG: tl.constexpr,
    PHASE: tl.constexpr, VEC: tl.constexpr, SLABS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Handle a middle dimension without transposing: a program walks down a strip of adjacent lines, and back up."""
    strips = tl.cdiv(tl.cast(inner, tl.int64), BLOCK)
    tasks = outer * strips * parts
    for turn in range(tiles.program(), tasks, tl.num_programs(0)):
        # The "apply" phase goes backwards, since the cache still holds what the "reduce" phase read last.
        task = tasks - 1 - turn if PHASE == "apply" else tl.cast(turn, tl.int64)
        stack, strip, part = task // strips // parts, task % strips, task // strips % parts
        if PHASE == "team":
            # A team's programs get consecutive numbers, so that they start together.
            strip, part = task // parts % strips, task % parts
        start, grad_start = stack * (x_outer // VEC * VEC), stack * (grad_outer // VEC * VEC)
        down, grad_down = x_stride // VEC * VEC, grad_stride // VEC * VEC
        slots = 2 * parts * (stack * strips + strip) * BLOCK + tl.arange(0, BLOCK)

        if PHASE == "whole":
            peak, total = _reduce_strip(
                x + start, down, x_inner, grad, grad_start, grad_down, grad_inner, strip, part, span, width, inner, LOG,
                VEC, SLABS, ROWS, BLOCK,
            )
        elif PHASE != "apply":
            other, done, due = part, 0, 1
            while done < due:
                own_peak, own_total = _reduce_strip(
                    x + start, down, x_inner, grad, grad_start, grad_down, grad_inner, strip, other, span, width, inner,
                    LOG, VEC, SLABS, ROWS, BLOCK,
                )
                tl.store(partials + slots + 2 * other * BLOCK, own_peak)
                tl.store(partials + slots + (2 * other + 1) * BLOCK, own_total)
                if PHASE == "team":
                    if done == 0:
                        due = _meet(arrivals + task // parts, parts, patience)
                    tl.debug_barrier()
                other, done = tl.where(other == 0, parts, other) - 1, done + 1
        if PHASE != "reduce":
            if PHASE != "whole":
                GROUP: tl.constexpr = 16 if PHASE == "team" else ROWS // SLABS
                peak, total = tiles.softmax_start(BLOCK, 1)
                for group in range(0, parts, GROUP):
                    some = group + tl.arange(0, GROUP)[:, None]
                    more_peak, more_total = _combine(partials + slots[None, :], some, parts, BLOCK)
                    peak, total = tiles.softmax_join(peak, total, more_peak, more_total)
            first, stop = part * span // ROWS, tl.cdiv(tl.minimum((part + 1) * span, width), ROWS)
            for step in range(first, stop):
                row, cols, mask = tiles.place(first + stop - 1 - step, strip, width, inner, ROWS, BLOCK, VEC)
                _apply(
                    x, start + row * down + cols * x_inner, grad, grad_start + row * grad_down + cols * grad_inner,
                    out + (stack * width + row) * (inner // VEC * VEC) + cols, mask, peak[None, :], total[None, :], LOG,
                )
