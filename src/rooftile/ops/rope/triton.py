"""The Triton kernel. A program loads its positions' angles once for all heads."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _entries(
    table: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
    HALF_TABLES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the entries for each pair's first and second channel, from the rows at which `table` points."""
    if INTERLEAVED and not HALF_TABLES:
        cols = tl.arange(0, 2 * BLOCK)[None, None, :]
        pairs = tl.load(table + cols, mask=inside & (cols < 2 * HALF)).to(tl.float32)
        first, second = tl.split(tl.reshape(pairs, [table.shape[0], 1, BLOCK, 2]))
    else:
        cols = tl.arange(0, BLOCK)[None, None, :]
        mask = inside & (cols < HALF)
        first = tl.load(table + cols, mask=mask).to(tl.float32)
        second = first if HALF_TABLES else tl.load(table + HALF + cols, mask=mask).to(tl.float32)
    return first, second


@triton.jit
def _rotate(
    x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_position: tl.tensor, out: tl.tensor, out_head: tl.tensor,
    out_position: tl.tensor, heads: tl.tensor, sequence: tl.tensor, position: tl.tensor, length: tl.tensor,
    cos_1: tl.tensor, cos_2: tl.tensor, sin_1: tl.tensor, sin_2: tl.tensor, HALF: tl.constexpr, CHANNELS: tl.constexpr,
    REST: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:
    if x is not None:
        for first_head in range(0, heads, HEADS):
            head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[None, :, None]
            source = x + sequence * x_batch + head * x_head + position * x_position
            target = out + sequence * length * heads * CHANNELS + head * out_head + position * out_position
            inside = (position < length) & (head < heads)
            if INTERLEAVED:
                cols = tl.arange(0, 2 * cos_1.shape[2])[None, None, :]
                mask = inside & (cols < 2 * HALF)
                pairs = tl.load(source + cols, mask=mask).to(tl.float32)
                first, second = tl.split(tl.reshape(pairs, [cos_1.shape[0], HEADS, cos_1.shape[2], 2]))
                turned = tl.interleave(first * cos_1 - second * sin_1, second * cos_2 + first * sin_2)
                tl.store(target + cols, turned, mask=mask)
            else:
                cols = tl.arange(0, cos_1.shape[2])[None, None, :]
                mask = inside & (cols < HALF)
                first = tl.load(source + cols, mask=mask).to(tl.float32)
                second = tl.load(source + HALF + cols, mask=mask).to(tl.float32)
                tl.store(target + cols, first * cos_1 - second * sin_1, mask=mask)
                tl.store(target + HALF + cols, second * cos_2 + first * sin_2, mask=mask)
            if CHANNELS > 2 * HALF:
                rest = 2 * HALF + tl.arange(0, REST)[None, None, :]
                passing = inside & (rest < CHANNELS)
                tl.store(target + rest, tl.load(source + rest, mask=passing), mask=passing)


@triton.jit(do_not_specialize=["batch", "length", "steps"])
def _rope(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_position: tl.tensor, new_q: tl.tensor, new_q_head: tl.tensor,
    new_q_position: tl.tensor, q_heads: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_position: tl.tensor, new_k: tl.tensor, new_k_head: tl.tensor,
    new_k_position: tl.tensor, k_heads: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, table_batch: tl.tensor, table_position: tl.tensor, batch: tl.tensor,
    length: tl.tensor, steps: tl.tensor, TRANSPOSED: tl.constexpr,
    HALF: tl.constexpr, CHANNELS: tl.constexpr, REST: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr, HALF_TABLES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), batch.to(tl.int64) * steps, tl.num_programs(0)):
        sequence = tl.cast(tile, tl.int64) // steps
        position = ((tile - sequence * steps) * ROWS + tl.arange(0, ROWS))[:, None, None]
        at, inside = sequence * table_batch + position * table_position, position < length
        cos_1, cos_2 = _entries(cos + at, inside, HALF, BLOCK, INTERLEAVED, HALF_TABLES)
        sin_1, sin_2 = _entries(sin + at, inside, HALF, BLOCK, INTERLEAVED, HALF_TABLES)
        if TRANSPOSED:
            sin_1, sin_2 = -sin_2, -sin_1
        _rotate(
            q, q_batch, q_head, q_position, new_q, new_q_head, new_q_position, q_heads,
            sequence, position, length, cos_1, cos_2, sin_1, sin_2, HALF, CHANNELS, REST, Q_HEADS, INTERLEAVED,
        )
        _rotate(
            k, k_batch, k_head, k_position, new_k, new_k_head, new_k_position, k_heads,
            sequence, position, length, cos_1, cos_2, sin_1, sin_2, HALF, CHANNELS, REST, K_HEADS, INTERLEAVED,
        )


@triton.jit
def _norm_and_rotate(
    x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_position: tl.tensor, out: tl.tensor, out_head: tl.tensor,
    out_position: tl.tensor, heads: tl.tensor, grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor,
    grad_position: tl.tensor, weight: tl.tensor, sums: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    table_batch: tl.tensor, table_position: tl.tensor, batch: tl.tensor, length: tl.tensor, steps: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, HALF: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalise and rotate q or k. If `grad` is given, run backward instead.

    Backward also writes this program's partial sum of the weight's gradient, unless `sums` is None.
    """
    lanes = tl.arange(0, BLOCK)
    cols = lanes[None, None, :]
    w_first = tl.load(weight + cols, mask=cols < HALF).to(tl.float32) + offset
    w_second = tl.load(weight + HALF + cols, mask=cols < HALF).to(tl.float32) + offset
    sum_first = tl.zeros([ROWS, HEADS, BLOCK], tl.float32)
    sum_second = sum_first
    for tile in range(tiles.program(), batch.to(tl.int64) * steps, tl.num_programs(0)):
        sequence = tl.cast(tile, tl.int64) // steps
        position = ((tile - sequence * steps) * ROWS + tl.arange(0, ROWS))[:, None, None]
        at, inside = sequence * table_batch + position * table_position, position < length
        cos_1, cos_2 = _entries(cos + at, inside, HALF, BLOCK, False, False)
        sin_1, sin_2 = _entries(sin + at, inside, HALF, BLOCK, False, False)
        for first_head in range(0, heads, HEADS):
            head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[None, :, None]
            source = x + sequence * x_batch + head * x_head + position * x_position + cols
            mask = inside & (cols < HALF) & (head < heads)
            first = tl.where(mask, tl.load(source, mask=mask).to(tl.float32), 0)
            second = tl.where(mask, tl.load(source + HALF, mask=mask).to(tl.float32), 0)
            scale = tl.rsqrt(tl.sum(first * first + second * second, 2) / (2 * HALF) + eps)[:, :, None]
            first, second = first * scale, second * scale
            if grad is None:
                first, second = first * w_first, second * w_second
                first, second = first * cos_1 - second * sin_1, second * cos_2 + first * sin_2
            else:
                source = grad + sequence * grad_batch + head * grad_head + position * grad_position + cols
                g_first = tl.load(source, mask=mask).to(tl.float32)
                g_second = tl.load(source + HALF, mask=mask).to(tl.float32)
                g_first, g_second = g_first * cos_1 + g_second * sin_2, g_second * cos_2 - g_first * sin_1
                if sums is not None:
                    sum_first += tl.where(mask, g_first * first, 0)
                    sum_second += tl.where(mask, g_second * second, 0)
                g_first, g_second = g_first * w_first, g_second * w_second
                along = tl.sum(tl.where(mask, g_first * first + g_second * second, 0), 2)[:, :, None] / (2 * HALF)
                first, second = (g_first - first * along) * scale, (g_second - second * along) * scale
            target = out + sequence * length * heads * (2 * HALF) + head * out_head + position * out_position + cols
            tl.store(target, first, mask=mask)
            tl.store(target + HALF, second, mask=mask)
    if sums is not None:
        own = sums + tiles.program() * (4 * HALF) + lanes
        tl.store(own, tl.sum(tl.sum(sum_first, 0), 0), mask=lanes < HALF)
        tl.store(own + HALF, tl.sum(tl.sum(sum_second, 0), 0), mask=lanes < HALF)


@triton.jit(do_not_specialize=["batch", "length", "steps"])
def _normed_rope(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_position: tl.tensor, new_q: tl.tensor, new_q_head: tl.tensor,
    new_q_position: tl.tensor, q_heads: tl.tensor, g_q: tl.tensor, g_q_batch: tl.tensor, g_q_head: tl.tensor,
    g_q_position: tl.tensor, q_weight: tl.tensor, q_sums: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_position: tl.tensor, new_k: tl.tensor, new_k_head: tl.tensor,
    new_k_position: tl.tensor, k_heads: tl.tensor, g_k: tl.tensor, g_k_batch: tl.tensor, g_k_head: tl.tensor,
    g_k_position: tl.tensor, k_weight: tl.tensor, k_sums: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, table_batch: tl.tensor, table_position: tl.tensor, batch: tl.tensor,
    length: tl.tensor, steps: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    HALF: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    _norm_and_rotate(
        q, q_batch, q_head, q_position, new_q, new_q_head, new_q_position, q_heads, g_q, g_q_batch, g_q_head,
        g_q_position, q_weight, q_sums, cos, sin, table_batch, table_position, batch, length, steps, eps,
        offset, HALF, Q_HEADS, ROWS, BLOCK,
    )
    _norm_and_rotate(
        k, k_batch, k_head, k_position, new_k, new_k_head, new_k_position, k_heads, g_k, g_k_batch, g_k_head,
        g_k_position, k_weight, k_sums, cos, sin, table_batch, table_position, batch, length, steps, eps,
        offset, HALF, K_HEADS, ROWS, BLOCK,
    )
