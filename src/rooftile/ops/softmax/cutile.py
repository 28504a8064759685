"""The cuTile kernels."""

from collections.abc import Callable

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.ops.softmax.plans import MAX_PARTS
from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles


def _term(y: Tile, g: Tile, LOG: bool) -> Tile:
    """Return the terms that backward sums over a line."""
    return g if LOG else g * y


def _result(x: Tile, g: Tile, peak: Tile, total: Tile, LOG: bool) -> Tile:
    if g is None:
        return x - peak - ct.log(total) if LOG else tiles.exp(x - peak) * tiles.inverse(total)
    return g - tiles.exp(x) * total if LOG else x * (g - total)


def _operands(x: Array, at: Tile, grad: Array, grad_at: Tile, mask: Tile) -> tuple[Tile, Tile]:
    """Load `x` and the gradient, filling masked lanes so that they add nothing to a line's statistics."""
    if grad is None:
        return tiles.load(x, at, mask, tiles.NEG_INF), None
    return tiles.load(x, at, mask), tiles.load(grad, grad_at, mask)


@Kernel
def _rows(
    x: Array, x_stride: int, grad: Array, grad_stride: int, out: Array, rows: int, width: int, LOG: bool, VEC: int,
    ROWS: int, BLOCK: int,
) -> None:
    """Handle rows that fit in a tile, reading each once."""

    def work(step: Tile) -> None:
        place = tiles.place(step, 0, rows, width, ROWS, BLOCK, VEC)
        v, g = _operands(x, place.at(x_stride), grad, place.at(grad_stride), place.mask)
        peak = ct.max(v, 1, keepdims=True)
        terms = tiles.exp(v - peak) if g is None else _term(v, g, LOG)
        place.store(out, width, _result(v, g, peak, ct.sum(terms, 1, keepdims=True), LOG))

    tiles.for_each(ct.cdiv(rows, ROWS), work)


def _reduce(
    x: Array, at: Tile, grad: Array, grad_at: Tile, lanes: Tile, length: Tile, limit: Tile, LOG: bool
) -> tuple[Tile, Tile]:
    """Return the maximum and sum over the columns below `limit` that `lanes` covers as it steps through `length`."""
    peak, total = tiles.softmax_start((tiles.groups(x, lanes).shape[0], 1))
    for block in range(ct.cdiv(length, lanes.shape[0])):
        cols = block * lanes.shape[0] + lanes
        v, g = _operands(x, at + cols, grad, grad_at + cols, cols < limit)
        if g is None:
            peak, total = tiles.softmax_update(peak, total, tiles.groups(x, v), 1)
        else:
            total += ct.sum(tiles.groups(x, _term(v, g, LOG)), 1, keepdims=True)
    return _finish(peak, total, grad, None)


def _finish(peak: Tile, total: Tile, grad: Array, axis: int | None) -> tuple[Tile, Tile]:
    return tiles.softmax_finish(peak, total, axis) if grad is None else (ct.max(peak, axis), ct.sum(total, axis))


def _combine(partials: Array, at: Tile, part: Tile, parts: int, LINES: int) -> tuple[Tile, Tile]:
    """Combine the parts' statistics. Each part has stored the maxima of `LINES` lines, followed by their sums."""
    peak = tiles.load(partials, at + 2 * part * LINES, part < parts, tiles.LOWEST)
    return tiles.softmax_finish(peak, tiles.load(partials, at + (2 * part + 1) * LINES, part < parts), 0)


def _share(
    reduce: Callable[[Tile], tuple[Tile, Tile]], partials: Array, at: Tile, part: Tile, parts: int, arrivals: Array,
    team: Tile, patience: int, LINES: int,
) -> None:
    """Store one part's statistics. In a team, wait for the other parts', and on a timeout compute them all here."""
    done, due = ct.full((), 0, ct.int64), ct.full((), 1, ct.int64)
    while done < due:
        peak, total = reduce(part)
        tiles.store(partials, at + 2 * part * LINES, peak)
        tiles.store(partials, at + (2 * part + 1) * LINES, total)
        if arrivals is not None:
            if done == 0:
                counts, polls = arrivals.get_raw_memory(), 0
                arrived = counts.atomic_add_offset(team, 1) + 1
                while (arrived < parts) & (polls < patience):
                    arrived, polls = counts.atomic_add_offset(team, 0, memory_order=ct.MemoryOrder.ACQUIRE), polls + 1
                due = ct.where(arrived < parts, parts, due)
        part, done = ct.where(part == 0, parts, part) - 1, done + 1


@Kernel
def _long_rows(
    x: Array, x_stride: int, grad: Array, grad_stride: int, out: Array, rows: int, width: int, partials: Array,
    parts: int, span: int, arrivals: Array, patience: int, LOG: bool, PHASE: str, IN_STEP: bool, RAGGED: bool,
    BLOCK: int,
) -> None:
    """Handle long rows by reading them twice. The second read goes backwards, to begin with what is still cached."""

    def work(task: Tile) -> None:
        row, part = (task, 0) if PHASE == "whole" else tiles.divide(task, parts)
        head, length, edges = tiles.split_row(row * width, width) if RAGGED else (0, width, None)

        def body(part: Tile) -> tuple[Tile, Tile, Tile, Tile]:
            count, first = tiles.aligned(tiles.short(ct.minimum(length - part * span, span))), head + part * span
            at, grad_at = row * x_stride + first, row * grad_stride + first
            if IN_STEP:
                at, grad_at = tiles.aligned(at), tiles.aligned(grad_at)
            return at, grad_at, tiles.aligned(row * width + first), count

        def reduce(part: Tile) -> tuple[Tile, Tile]:
            at, grad_at, _, count = body(part)
            peak, total = _reduce(x, at, grad, grad_at, tiles.lanes(BLOCK), count, count, LOG)
            if RAGGED:
                # The first part also handles the row's unaligned ends.
                limit = ct.where(part == 0, width, 0)
                edge_peak, edge_total = _reduce(x, row * x_stride, grad, row * grad_stride, edges, 1, limit, LOG)
                peak, total = tiles.softmax_join(peak, total, edge_peak, edge_total)
            return peak, total

        if PHASE == "whole":
            peak, total = reduce(part)
        elif PHASE != "apply":
            _share(reduce, partials, 2 * row * parts, part, parts, arrivals, row, patience, 1)
        if PHASE != "reduce":
            if PHASE != "whole":
                peak, total = _combine(partials, 2 * row * parts, tiles.lanes(MAX_PARTS), parts, 1)
            at, grad_at, out_at, count = body(part)
            blocks = ct.cdiv(count, BLOCK)
            for block in range(blocks):
                cols = (blocks - 1 - block) * BLOCK + tiles.lanes(BLOCK)
                v, g = _operands(x, at + cols, grad, grad_at + cols, cols < count)
                tiles.store(out, out_at + cols, _result(v, g, peak, total, LOG), cols < count)
            if RAGGED:
                mask = edges < ct.where(part == 0, width, 0)
                v, g = _operands(x, row * x_stride + edges, grad, row * grad_stride + edges, mask)
                tiles.store(out, row * width + edges, _result(v, g, peak, total, LOG), mask)

    tiles.for_each(rows * parts, work)


@Kernel
def _strips(
    x: Array, x_outer: int, x_stride: int, x_inner: int, grad: Array, grad_outer: int, grad_stride: int,
    grad_inner: int, out: Array, outer: int, width: int, inner: int, partials: Array, parts: int, span: int,
    arrivals: Array, patience: int, LOG: bool, PHASE: str, VEC: int, SLABS: int, ROWS: int, BLOCK: int,
) -> None:
    """Handle a middle dimension without transposing: a program walks down a strip of adjacent lines, and back up."""
    strips = ct.cdiv(inner, BLOCK)
    tasks = outer * strips * parts

    def work(turn: Tile) -> None:
        # The "apply" phase goes backwards, since the cache still holds what the "reduce" phase read last.
        task = tasks - 1 - turn if PHASE == "apply" else turn
        stack, strip, part = task // strips // parts, task % strips, task // strips % parts
        if PHASE == "team":
            # A team's programs get consecutive numbers, so that they start together.
            strip, part = task // parts % strips, task % parts
        slots = 2 * parts * (stack * strips + strip) * BLOCK + tiles.lanes(BLOCK)

        def operands(place: tiles.Place) -> tuple[Tile, Tile]:
            def at(stacks: int, down: int, across: int) -> Tile:
                cols = place.cols if VEC > 1 else place.cols * across
                return tiles.aligned(stack * stacks, VEC) + place.row * tiles.aligned(down, VEC) + cols

            return _operands(
                x, at(x_outer, x_stride, x_inner), grad, at(grad_outer, grad_stride, grad_inner), place.mask
            )

        def steps(part: Tile) -> tuple[Tile, Tile]:
            return part * span // ROWS, ct.cdiv(ct.minimum((part + 1) * span, width), ROWS)

        def reduce(part: Tile) -> tuple[Tile, Tile]:
            slabs, (first, stop) = (SLABS, ROWS // SLABS, BLOCK), steps(part)
            peaks, totals = tiles.softmax_start((1, ROWS // SLABS, BLOCK))
            for step in range(first, stop):
                v, g = operands(tiles.place(step, strip, width, inner, ROWS, BLOCK, VEC))
                if g is None:
                    peaks, totals = tiles.softmax_update(peaks, totals, ct.reshape(v, slabs), 0)
                else:
                    totals += ct.sum(ct.reshape(_term(v, g, LOG), slabs), 0, keepdims=True)
            return _finish(ct.reshape(peaks, slabs[1:]), ct.reshape(totals, slabs[1:]), grad, 0)

        if PHASE == "whole":
            peak, total = reduce(part)
        elif PHASE != "apply":
            _share(reduce, partials, slots, part, parts, arrivals, task // parts, patience, BLOCK)
        if PHASE != "reduce":
            if PHASE != "whole":
                size = 16 if PHASE == "team" else ROWS // SLABS
                peak, total = tiles.softmax_start((BLOCK,))
                for group in range(0, tiles.short(parts), size):
                    some = group + tiles.lanes(size)[:, None]
                    more_peak, more_total = _combine(partials, slots[None, :], some, parts, BLOCK)
                    peak, total = tiles.softmax_join(peak, total, more_peak, more_total)
            first, stop = steps(part)
            for step in range(first, stop):
                place = tiles.place(first + stop - 1 - step, strip, width, inner, ROWS, BLOCK, VEC)
                v, g = operands(place)
                at = tiles.aligned(stack * width * inner, VEC) + place.at(inner)
                tiles.store(out, at, _result(v, g, peak[None, :], total[None, :], LOG), place.mask)

    tiles.for_each(tasks, work)
