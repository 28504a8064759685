"""The Triton kernels.

Positions count from their document's start. A query sees from `before` keys before its own to `after` keys after it. A
raw score is q . k, or with a softcap tanh(`squash` * q . k). Multiplied by `unit`, it is an exponent for `exp2`.
"""

from typing import Any

import triton
import triton.language as tl

from rooftile.ops.attention.forest import ForestColumn
from rooftile.tiles import triton as tiles
from rooftile.tiles.triton_heads import dot, plane, store

# The count of documents that `_task` searches at once.
_SEARCH = tl.constexpr(256)
_COLUMNS = tl.constexpr(len(ForestColumn))
_PARENT, _DEPTH, _OFFSET, _RANK, _END, _RANKED = (tl.constexpr(column.value) for column in ForestColumn)


def _jit(*tensors: str) -> Any:
    sizes = "planes", "together", "heads", "group", "length", "before", "after", "parts"
    return triton.jit(do_not_specialize=[*(x + part for x in tensors for part in ("_batch", "_head", "_step")), *sizes])


@triton.jit
def _slots(documents: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Count the tile slots of one head. Document d's tiles begin at slot `bounds[d] // ROWS + d`, so a few are idle."""
    if documents is None:
        slots = tl.cdiv(length, ROWS)
    else:
        slots = length // ROWS + tl.load(documents)
    return slots.to(tl.int64)


@triton.jit
def _task(
    task: tl.tensor, slots: tl.tensor, together: tl.tensor, heads: tl.tensor, bounds: tl.tensor, documents: tl.tensor,
    length: tl.tensor, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Decode a task's number into the tile that it computes.

    Return the batch, the head, the document, its start, its size, the count of its visible tokens, and the tile's first
    position. Under a causal mask the tiles' costs differ, and `LAST_FIRST` lets the most expensive start first.
    """
    section, rest = task // (slots * together), task % (slots * together)
    line, slot = section * together + rest % together, (rest // together).to(tl.int32)
    if LAST_FIRST:
        slot = slots.to(tl.int32) - 1 - slot
    if bounds is None:
        document, begin, size, visible, first = tl.zeros_like(slot), tl.zeros_like(slot), length, length, slot * ROWS
    else:
        count, document = tl.load(documents), tl.zeros_like(slot) - 1
        for searched in range(0, count, _SEARCH):
            numbers = searched + tl.arange(0, _SEARCH)
            starts = tl.load(bounds + tl.minimum(numbers, count)) // ROWS + numbers
            document += tl.sum((starts <= slot).to(tl.int32), 0)
        begin = tl.load(bounds + document)
        size, first = tl.load(bounds + document + 1) - begin, (slot - begin // ROWS - document) * ROWS
        visible = tl.where(tl.minimum(document, count - 1 - document) > 0, size, 0)
    return line // heads, line % heads, document, begin.to(tl.int64), size, visible, first


@triton.jit
def _relatives(forest: tl.tensor, document: tl.tensor, DESCENDANTS: tl.constexpr) -> tl.tensor:
    """Count the document and its ancestors, or with `DESCENDANTS` the document and its descendants."""
    if forest is None:
        count = 1
    elif DESCENDANTS:
        count = tl.load(forest + _COLUMNS * document + _END) - tl.load(forest + _COLUMNS * document + _RANK)
    else:
        count = tl.load(forest + _COLUMNS * document + _DEPTH) + 1
    return count


@triton.jit
def _relative(
    forest: tl.tensor, bounds: tl.tensor, document: tl.tensor, number: tl.tensor, begin: tl.tensor, visible: tl.tensor,
    first: tl.tensor, DESCENDANTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the start and visible size of the document's relative `number`, and `first` as a position within it.

    Ancestors are numbered from the root down.
    """
    if forest is not None:
        own = forest + _COLUMNS * document
        if DESCENDANTS:
            other = tl.load(forest + _COLUMNS * (tl.load(own + _RANK) + number) + _RANKED)
        else:
            other = document
            for _ in range(number, tl.load(own + _DEPTH)):
                other = tl.load(forest + _COLUMNS * other + _PARENT)
        begin = tl.load(bounds + other).to(tl.int64)
        visible = tl.where(other == document, visible, tl.load(bounds + other + 1) - begin.to(tl.int32))
        first += tl.load(own + _OFFSET) - tl.load(forest + _COLUMNS * other + _OFFSET)
    return begin, visible, first


@triton.jit
def _origin(
    x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_step: tl.tensor, batch: tl.tensor, head: tl.tensor,
    begin: tl.tensor, VEC: tl.constexpr,
) -> tl.tensor:
    return plane(x, x_batch, x_head, batch, head, VEC) + begin * (x_step // VEC * VEC)


@triton.jit
def _load(
    origin: tl.tensor, step: tl.tensor, first: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr, CHANNELS: tl.constexpr,
    PADDED: tl.constexpr, VEC: tl.constexpr,
) -> tl.tensor:
    """Load `COUNT` positions starting at `first`. Positions from `stop` on read as zero."""
    rows, cols, stride = tl.arange(0, COUNT)[:, None], tl.arange(0, PADDED)[None, :], step // VEC * VEC
    mask = rows < stop - first
    if CHANNELS != PADDED:
        mask &= cols < CHANNELS
    return tl.load(origin + tl.cast(first, tl.int64) * stride + (rows * stride + cols), mask=mask, other=0)


@triton.jit
def _raw_scores(own: tl.tensor, other: tl.tensor, squash: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the raw scores and the softcap's derivative, which is 1 without a softcap."""
    raw, slope = dot(own, tl.trans(other)), 1.0
    if squash is not None:
        raw, slope = tiles.tanh_and_slope(raw * squash)
    return raw, slope


@triton.jit
def _masked(
    raw: tl.tensor, first: tl.tensor, number: tl.tensor, stop: tl.tensor, before: tl.tensor, after: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    """Set the scores outside the attention pattern to -inf. Only blocks at its edges pay for comparing positions."""
    own, numbers = first + tl.arange(0, raw.shape[0]), number + tl.arange(0, raw.shape[1])
    lowest_margin = number - (first + raw.shape[0] - 1 - before)
    highest_margin = tl.minimum(first + after, stop - 1) - (number + raw.shape[1] - 1)
    if tl.minimum(lowest_margin, highest_margin) < 0:
        low, high = own - before, tl.minimum(own + after, stop - 1)
        raw = tl.where((numbers[None, :] >= low[:, None]) & (numbers[None, :] <= high[:, None]), raw, tiles.NEG_INF)
    if present is not None:
        raw = tl.where(tl.load(present + numbers, mask=numbers < stop, other=0)[None, :] != 0, raw, tiles.NEG_INF)
    return raw


@_jit("q", "k", "v", "out")
def _attend(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_step: tl.tensor,
    lse: tl.tensor, sinks: tl.tensor, bounds: tl.tensor, documents: tl.tensor, present: tl.tensor, forest: tl.tensor,
    planes: tl.tensor, together: tl.tensor, heads: tl.tensor, group: tl.tensor, length: tl.tensor,
    before: tl.tensor, after: tl.tensor, scale: tl.tensor, squash: tl.tensor, unit: tl.tensor,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, V_CHANNELS: tl.constexpr, V_PADDED: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    slots = _slots(documents, length, ROWS)
    for task in range(tiles.program(), slots * planes, tl.num_programs(0)):
        batch, head, document, begin, size, visible, first = _task(
            task, slots, together, heads, bounds, documents, length, ROWS, True
        )
        if first < size:
            own = first + tl.arange(0, ROWS)
            q_origin = _origin(q, q_batch, q_head, q_step, batch, head, begin, VEC)
            queries = _load(q_origin, q_step, first, size, ROWS, CHANNELS, PADDED, VEC)
            peak, total = tiles.softmax_start(ROWS, 1)
            if sinks is not None:
                sink = tl.load(sinks + head) * tiles.LOG2E
                peak = tl.maximum(peak, sink)
                total = tl.exp2(sink - peak)
            result = tl.zeros([ROWS, V_PADDED], tl.float32)
            for ancestor in range(_relatives(forest, document, False)):
                start, seen, at = _relative(forest, bounds, document, ancestor, begin, visible, first, False)
                k_origin = _origin(k, k_batch, k_head, k_step, batch, head // group, start, VEC)
                v_origin = _origin(v, v_batch, v_head, v_step, batch, head // group, start, VEC)
                flags = present if present is None else present + batch * length + start
                stop = tl.minimum(at + ROWS + after, seen)
                # Blocks begin at multiples of their size, so that a query's result does not depend on its tile.
                for number in range(tl.maximum(at - before, 0) // BLOCK * BLOCK, stop, BLOCK):
                    keys = _load(k_origin, k_step, number, stop, BLOCK, CHANNELS, PADDED, VEC)
                    raw = _masked(_raw_scores(queries, keys, squash)[0], at, number, stop, before, after, flags)
                    higher = tl.maximum(peak, tl.max(raw, 1) * unit)
                    p, shrink = tl.exp2(raw * unit - higher[:, None]), tl.exp2(peak - higher)
                    values = _load(v_origin, v_step, number, stop, BLOCK, V_CHANNELS, V_PADDED, VEC)
                    result = dot(p, values, result * shrink[:, None])
                    peak, total = higher, total * shrink + tl.sum(p, 1)
            # A query that saw nothing gives zeros, and needs a finite logsumexp.
            peak, total = tl.where(total == 0, 0, peak), tl.where(total == 0, 1, total)
            out_origin = _origin(out, out_batch, out_head, out_step, batch, head, begin, VEC)
            store(out_origin, out_step, own, own < size, result * (1 / total)[:, None], V_CHANNELS, VEC)
            tl.store(lse + (batch * heads + head) * length + begin + own, peak + tl.log2(total), mask=own < size)


@_jit("q", "k", "v", "out", "grad", "d_q")
def _query_gradient(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_step: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_step: tl.tensor,
    d_q: tl.tensor, d_q_batch: tl.tensor, d_q_head: tl.tensor, d_q_step: tl.tensor,
    lse: tl.tensor, sums: tl.tensor, bounds: tl.tensor, documents: tl.tensor, present: tl.tensor, forest: tl.tensor,
    planes: tl.tensor, together: tl.tensor, heads: tl.tensor, group: tl.tensor, length: tl.tensor,
    before: tl.tensor, after: tl.tensor, scale: tl.tensor, squash: tl.tensor, unit: tl.tensor,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, V_CHANNELS: tl.constexpr, V_PADDED: tl.constexpr, VEC: tl.constexpr,
    EXACT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the gradient of q, and fill `sums` with each query's logsumexp and mean gradient.

    A mean computed from the rounded output is slightly off, so with `EXACT` it is summed from the probabilities.
    """
    slots = _slots(documents, length, ROWS)
    for task in range(tiles.program(), slots * planes, tl.num_programs(0)):
        batch, head, document, begin, size, visible, first = _task(
            task, slots, together, heads, bounds, documents, length, ROWS, True
        )
        if first < size:
            own, line = first + tl.arange(0, ROWS), (batch * heads + head) * length + begin
            grad_origin = _origin(grad, grad_batch, grad_head, grad_step, batch, head, begin, VEC)
            out_origin = _origin(out, out_batch, out_head, out_step, batch, head, begin, VEC)
            g = _load(grad_origin, grad_step, first, visible, ROWS, V_CHANNELS, V_PADDED, VEC)
            output = _load(out_origin, out_step, first, visible, ROWS, V_CHANNELS, V_PADDED, VEC)
            mean = tl.sum(g.to(tl.float32) * output.to(tl.float32), 1)
            exact, log_total = tl.zeros_like(mean), tl.load(lse + line + own, mask=own < size, other=0)
            if EXACT or d_q is not None:
                q_origin = _origin(q, q_batch, q_head, q_step, batch, head, begin, VEC)
                queries = _load(q_origin, q_step, first, size, ROWS, CHANNELS, PADDED, VEC)
                result = tl.zeros([ROWS, PADDED], tl.float32)
                for ancestor in range(_relatives(forest, document, False)):
                    start, seen, at = _relative(forest, bounds, document, ancestor, begin, visible, first, False)
                    k_origin = _origin(k, k_batch, k_head, k_step, batch, head // group, start, VEC)
                    v_origin = _origin(v, v_batch, v_head, v_step, batch, head // group, start, VEC)
                    flags = present if present is None else present + batch * length + start
                    stop = tl.minimum(at + ROWS + after, seen)
                    for number in range(tl.maximum(at - before, 0), stop, BLOCK):
                        keys = _load(k_origin, k_step, number, stop, BLOCK, CHANNELS, PADDED, VEC)
                        values = _load(v_origin, v_step, number, stop, BLOCK, V_CHANNELS, V_PADDED, VEC)
                        raw, slope = _raw_scores(queries, keys, squash)
                        p = tl.exp2(_masked(raw, at, number, stop, before, after, flags) * unit - log_total[:, None])
                        d_p = dot(g, tl.trans(values))
                        result = dot(p * (d_p - mean[:, None]) * slope, keys, result)
                        if EXACT:
                            exact += tl.sum(p * d_p, 1)
                if d_q is not None:
                    d_q_origin = _origin(d_q, d_q_batch, d_q_head, d_q_step, batch, head, begin, VEC)
                    store(d_q_origin, d_q_step, own, own < size, result * scale, CHANNELS, VEC)
            tl.store(sums + 2 * line + 2 * own, log_total, mask=own < size)
            tl.store(sums + 2 * line + 1 + 2 * own, exact if EXACT else mean, mask=own < size)


@_jit("q", "k", "v", "grad", "d_k", "d_v")
def _key_gradients(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_step: tl.tensor,
    d_k: tl.tensor, d_k_batch: tl.tensor, d_k_head: tl.tensor, d_k_step: tl.tensor,
    d_v: tl.tensor, d_v_batch: tl.tensor, d_v_head: tl.tensor, d_v_step: tl.tensor,
    sums: tl.tensor, parts: tl.tensor, bounds: tl.tensor, documents: tl.tensor, present: tl.tensor, forest: tl.tensor,
    planes: tl.tensor, together: tl.tensor, heads: tl.tensor, group: tl.tensor, length: tl.tensor,
    before: tl.tensor, after: tl.tensor, scale: tl.tensor, squash: tl.tensor, unit: tl.tensor,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, V_CHANNELS: tl.constexpr, V_PADDED: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the gradients of k and v, summed over the documents that see each key, and over `group` query heads.

    The gradients have `parts` heads for each head of k.
    """
    slots = _slots(documents, length, ROWS)
    for task in range(tiles.program(), slots * planes, tl.num_programs(0)):
        batch, head, document, begin, size, visible, first = _task(
            task, slots, together, heads // group, bounds, documents, length, ROWS, False
        )
        if first < size:
            own = first + tl.arange(0, ROWS)
            k_origin = _origin(k, k_batch, k_head, k_step, batch, head // parts, begin, VEC)
            v_origin = _origin(v, v_batch, v_head, v_step, batch, head // parts, begin, VEC)
            keys = _load(k_origin, k_step, first, size, ROWS, CHANNELS, PADDED, VEC)
            values = _load(v_origin, v_step, first, size, ROWS, V_CHANNELS, V_PADDED, VEC)
            key_sum, value_sum = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, V_PADDED], tl.float32)
            for descendant in range(_relatives(forest, document, True)):
                start, seen, at = _relative(forest, bounds, document, descendant, begin, visible, first, True)
                low, stop = tl.maximum(at - after, 0), tl.minimum(at + ROWS + before, seen)
                # One loop goes through all the heads, so that its pipeline fills only once.
                member, number = tl.zeros_like(low), low
                for _ in range(tl.cdiv(tl.maximum(stop - low, 0), BLOCK) * group):
                    sharer, numbers = head * group + member, number + tl.arange(0, BLOCK)
                    q_origin = _origin(q, q_batch, q_head, q_step, batch, sharer, start, VEC)
                    grad_origin = _origin(grad, grad_batch, grad_head, grad_step, batch, sharer, start, VEC)
                    line = (batch * heads + sharer) * length + start
                    queries = _load(q_origin, q_step, number, stop, BLOCK, CHANNELS, PADDED, VEC)
                    g = _load(grad_origin, grad_step, number, stop, BLOCK, V_CHANNELS, V_PADDED, VEC)
                    pairs = sums + 2 * line + (2 * numbers[:, None] + tl.arange(0, 2)[None, :])
                    log_total, mean = tl.split(tl.load(pairs, mask=numbers[:, None] < stop, other=0))
                    raw, slope = _raw_scores(keys, queries, squash)
                    if d_k is not None:
                        d_p = dot(values, tl.trans(g))
                    p = tl.exp2(_masked(raw, at, number, stop, after, before, None) * unit - log_total[None, :])
                    if d_v is not None:
                        value_sum = dot(p, g, value_sum)
                    if d_k is not None:
                        key_sum = dot(p * (d_p - mean[None, :]) * slope, queries, key_sum)
                    number += BLOCK
                    member, number = member + (number >= stop).to(tl.int32), tl.where(number >= stop, low, number)
            if present is not None:
                # Each key has its own row of the sums, so a masked key can be zeroed once, at the end.
                kept = tl.load(present + batch * length + begin + own, mask=own < size, other=0)[:, None] != 0
                key_sum, value_sum = tl.where(kept, key_sum, 0), tl.where(kept, value_sum, 0)
            if d_k is not None:
                d_k_origin = _origin(d_k, d_k_batch, d_k_head, d_k_step, batch, head, begin, VEC)
                store(d_k_origin, d_k_step, own, own < size, key_sum * scale, CHANNELS, VEC)
            if d_v is not None:
                d_v_origin = _origin(d_v, d_v_batch, d_v_head, d_v_step, batch, head, begin, VEC)
                store(d_v_origin, d_v_step, own, own < size, value_sum, V_CHANNELS, VEC)


@_jit("split", "out")
def _add_parts(
    split: tl.tensor, split_batch: tl.tensor, split_head: tl.tensor, split_step: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_step: tl.tensor,
    parts: tl.tensor, planes: tl.tensor, heads: tl.tensor, length: tl.tensor,
    CHANNELS: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Make each head of `out` the sum of `parts` adjacent heads of `split`."""
    slots = _slots(None, length, ROWS)
    for task in range(tiles.program(), slots * planes, tl.num_programs(0)):
        batch, head, first = task // slots // heads, task // slots % heads, (task % slots).to(tl.int32) * ROWS
        total, own = tl.zeros([ROWS, BLOCK], tl.float32), first + tl.arange(0, ROWS)
        for part in range(parts):
            origin = plane(split, split_batch, split_head, batch, head * parts + part, VEC)
            total += _load(origin, split_step, first, length, ROWS, CHANNELS, BLOCK, VEC).to(tl.float32)
        store(plane(out, out_batch, out_head, batch, head, VEC), out_step, own, own < length, total, CHANNELS, VEC)
