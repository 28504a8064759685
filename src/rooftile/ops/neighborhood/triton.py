"""The Triton kernels."""

from typing import Any

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles
from rooftile.tiles.triton_heads import dot, plane, store


def _jit(*tensors: str) -> Any:
    strides = [name + part for name in tensors for part in ("_batch", "_head", "_step")]
    sizes = ["tasks", "heads", "length", "dilation", "steps", "before", "after", "kept"]
    return triton.jit(do_not_specialize=strides + sizes)


@triton.jit
def _task(
    turn: tl.tensor, turns: tl.tensor, tasks: tl.tensor, heads: tl.tensor, length: tl.tensor, dilation: tl.tensor,
    steps: tl.tensor, ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a task's batch, head and group, the group's last index, and the first index that the program owns.

    Unless the grid is capped, `turns` is 1 and the caller's loop compiles away. Tasks are short, so that matters. So
    does the cost of these divisions, which use the integer width of `tasks`. A surplus turn repeats the program's first
    task.
    """
    task = tl.program_id(0).to(tasks.dtype)
    stride = tl.cast(turn, tl.int64) * tl.num_programs(0)
    task += tl.where(stride < tasks - task, stride, 0).to(tasks.dtype)
    line, step = task // steps, task % steps
    number, group = line // dilation, (line % dilation).to(tl.int32)
    batch, head = (number // heads).to(tl.int64), (number % heads).to(tl.int64)
    return batch, head, group, (length - 1 - group) // dilation, step.to(tl.int32) * ROWS


@triton.jit
def _keys_of(
    query: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and last key that a query sees.

    At the sequence's ends they stay at least `kept` apart, which is 0 unless the window shifts.
    """
    return tl.maximum(tl.minimum(query - before, last - kept), 0), tl.minimum(tl.maximum(query + after, kept), last)


@triton.jit
def _queries_of(
    key: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and last query that see a key."""
    first = tl.where(key <= kept, 0, tl.maximum(key - after, 0))
    return first, tl.where(key >= last - kept, last, tl.minimum(key + before, last))


@triton.jit
def _load(
    origin: tl.tensor, step: tl.tensor, at: tl.tensor, CHANNELS: tl.constexpr, PADDED: tl.constexpr, VEC: tl.constexpr
) -> tl.tensor:
    """Load the positions `at`. Callers clamp them to the sequence, so only padded channels need a mask."""
    cols = tl.arange(0, PADDED)[None, :]
    pointers = origin + at.to(tl.int64)[:, None] * (step // VEC * VEC) + cols
    if CHANNELS == PADDED:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, mask=cols < CHANNELS)
        tile = tl.where(cols < CHANNELS, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def _scores(
    own: tl.tensor, other: tl.tensor, numbers: tl.tensor, low: tl.tensor, high: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Return the scores, scaled for `exp2`, with -inf outside each row's window from `low` to `high`."""
    seen = (numbers[None, :] >= low[:, None]) & (numbers[None, :] <= high[:, None])
    return tl.where(seen, dot(own, tl.trans(other)) * (scale * tiles.LOG2E), tiles.NEG_INF)


@_jit("q", "k", "v", "out")
def _forward(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_step: tl.tensor,
    lse: tl.tensor, turns: tl.tensor, tasks: tl.tensor, heads: tl.tensor, length: tl.tensor, dilation: tl.tensor,
    steps: tl.tensor, before: tl.tensor, after: tl.tensor, kept: tl.tensor, scale: tl.tensor, CHANNELS: tl.constexpr,
    PADDED: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for turn in range(0, turns):
        batch, head, group, last, first = _task(turn, turns, tasks, heads, length, dilation, steps, ROWS)
        own = first + tl.arange(0, ROWS)
        at = group + dilation * tl.minimum(own, last)
        low, high = _keys_of(tl.minimum(own, last), last, before, after, kept)
        start, _ = _keys_of(first, last, before, after, kept)
        _, stop = _keys_of(first + ROWS - 1, last, before, after, kept)
        queries = _load(plane(q, q_batch, q_head, batch, head, VEC), q_step, at, CHANNELS, PADDED, VEC)
        k_plane, v_plane = plane(k, k_batch, k_head, batch, head, VEC), plane(v, v_batch, v_head, batch, head, VEC)
        peak, total = tiles.softmax_start(ROWS, 1)
        result = tl.zeros([ROWS, PADDED], tl.float32)
        for number in range(start, stop + 1, BLOCK):
            numbers = number + tl.arange(0, BLOCK)
            there = group + dilation * tl.minimum(numbers, stop)
            scores = _scores(queries, _load(k_plane, k_step, there, CHANNELS, PADDED, VEC), numbers, low, high, scale)
            higher = tl.maximum(peak, tl.max(scores, 1))
            p, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            result = dot(p, _load(v_plane, v_step, there, CHANNELS, PADDED, VEC), result * shrink[:, None])
            peak, total = higher, total * shrink + tl.sum(p, 1)
        result *= (1 / total)[:, None]
        store(plane(out, out_batch, out_head, batch, head, VEC), out_step, at, own <= last, result, CHANNELS, VEC)
        tl.store(lse + (batch * heads + head) * length + at, peak + tl.log2(total), mask=own <= last)


@_jit("q", "k", "v", "out", "grad", "d_q")
def _query_gradient(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_step: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_step: tl.tensor,
    d_q: tl.tensor, d_q_batch: tl.tensor, d_q_head: tl.tensor, d_q_step: tl.tensor,
    lse: tl.tensor, means: tl.tensor, turns: tl.tensor, tasks: tl.tensor, heads: tl.tensor, length: tl.tensor,
    dilation: tl.tensor, steps: tl.tensor, before: tl.tensor, after: tl.tensor, kept: tl.tensor, scale: tl.tensor,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the gradient of q, and fill `means` with each query's mean gradient of its probabilities.

    That mean is the dot product of the output and its gradient, which is slightly off because the output was rounded. A
    row's `d_scores` should sum to 0, so their actual sum is used to correct it.
    """
    for turn in range(0, turns):
        batch, head, group, last, first = _task(turn, turns, tasks, heads, length, dilation, steps, ROWS)
        own = first + tl.arange(0, ROWS)
        at, line = group + dilation * tl.minimum(own, last), (batch * heads + head) * length
        g = _load(plane(grad, grad_batch, grad_head, batch, head, VEC), grad_step, at, CHANNELS, PADDED, VEC)
        output = _load(plane(out, out_batch, out_head, batch, head, VEC), out_step, at, CHANNELS, PADDED, VEC)
        mean = tl.sum(g.to(tl.float32) * output.to(tl.float32), 1)
        low, high = _keys_of(tl.minimum(own, last), last, before, after, kept)
        start, _ = _keys_of(first, last, before, after, kept)
        _, stop = _keys_of(first + ROWS - 1, last, before, after, kept)
        queries = _load(plane(q, q_batch, q_head, batch, head, VEC), q_step, at, CHANNELS, PADDED, VEC)
        k_plane, v_plane = plane(k, k_batch, k_head, batch, head, VEC), plane(v, v_batch, v_head, batch, head, VEC)
        log_total, excess = tl.load(lse + line + at), tl.zeros([ROWS], tl.float32)
        result = tl.zeros([ROWS, PADDED], tl.float32)
        mean_key = result
        for number in range(start, stop + 1, BLOCK):
            numbers = number + tl.arange(0, BLOCK)
            there = group + dilation * tl.minimum(numbers, stop)
            keys = _load(k_plane, k_step, there, CHANNELS, PADDED, VEC)
            p = tl.exp2(_scores(queries, keys, numbers, low, high, scale) - log_total[:, None])
            d_p = dot(g, tl.trans(_load(v_plane, v_step, there, CHANNELS, PADDED, VEC)))
            d_scores = p * (d_p - mean[:, None])
            result, mean_key = dot(d_scores, keys, result), dot(p, keys, mean_key)
            excess += tl.sum(d_scores, 1)
        if d_q is not None:
            result = (result - excess[:, None] * mean_key) * scale
            store(plane(d_q, d_q_batch, d_q_head, batch, head, VEC), d_q_step, at, own <= last, result, CHANNELS, VEC)
        tl.store(means + line + at, mean + excess, mask=own <= last)


@_jit("q", "k", "v", "grad", "d_k", "d_v")
def _key_gradients(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_step: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_step: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_step: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_step: tl.tensor,
    d_k: tl.tensor, d_k_batch: tl.tensor, d_k_head: tl.tensor, d_k_step: tl.tensor,
    d_v: tl.tensor, d_v_batch: tl.tensor, d_v_head: tl.tensor, d_v_step: tl.tensor,
    lse: tl.tensor, means: tl.tensor, turns: tl.tensor, tasks: tl.tensor, heads: tl.tensor, length: tl.tensor,
    dilation: tl.tensor, steps: tl.tensor, before: tl.tensor, after: tl.tensor, kept: tl.tensor, scale: tl.tensor,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for turn in range(0, turns):
        batch, head, group, last, first = _task(turn, turns, tasks, heads, length, dilation, steps, ROWS)
        own = first + tl.arange(0, ROWS)
        at, line = group + dilation * tl.minimum(own, last), (batch * heads + head) * length
        low, high = _queries_of(own, last, before, after, kept)
        start, _ = _queries_of(first, last, before, after, kept)
        _, stop = _queries_of(first + ROWS - 1, last, before, after, kept)
        keys = _load(plane(k, k_batch, k_head, batch, head, VEC), k_step, at, CHANNELS, PADDED, VEC)
        values = _load(plane(v, v_batch, v_head, batch, head, VEC), v_step, at, CHANNELS, PADDED, VEC)
        q_plane = plane(q, q_batch, q_head, batch, head, VEC)
        grad_plane = plane(grad, grad_batch, grad_head, batch, head, VEC)
        key_sum = tl.zeros([ROWS, PADDED], tl.float32)
        value_sum = key_sum
        for number in range(start, stop + 1, BLOCK):
            numbers = number + tl.arange(0, BLOCK)
            there = group + dilation * tl.minimum(numbers, stop)
            queries = _load(q_plane, q_step, there, CHANNELS, PADDED, VEC)
            g = _load(grad_plane, grad_step, there, CHANNELS, PADDED, VEC)
            p = tl.exp2(_scores(keys, queries, numbers, low, high, scale) - tl.load(lse + line + there)[None, :])
            if d_v is not None:
                value_sum = dot(p, g, value_sum)
            if d_k is not None:
                d_p = dot(values, tl.trans(g))
                key_sum = dot(p * (d_p - tl.load(means + line + there)[None, :]), queries, key_sum)
        if d_k is not None:
            d_k_plane = plane(d_k, d_k_batch, d_k_head, batch, head, VEC)
            store(d_k_plane, d_k_step, at, own <= last, key_sum * scale, CHANNELS, VEC)
        if d_v is not None:
            store(
                plane(d_v, d_v_batch, d_v_head, batch, head, VEC), d_v_step, at, own <= last, value_sum, CHANNELS, VEC
            )
