"""The Triton kernel. A program loads its positions' angles once for all heads."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _rotate(
    x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_position: tl.tensor, out: tl.tensor, out_head: tl.tensor,
    out_position: tl.tensor, heads: tl.tensor, sequence: tl.tensor, position: tl.tensor, length: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr, CHANNELS: tl.constexpr, REST: tl.constexpr, HEADS: tl.constexpr,
) -> None:
    if x is not None:
        for first_head in range(0, heads, HEADS):
            head = (first_head + tl.arange(0, HEADS)).to(tl.int64)[None, :, None]
            source = x + sequence * x_batch + head * x_head + position * x_position
            target = out + sequence * length * heads * CHANNELS + head * out_head + position * out_position
            inside = (position < length) & (head < heads)
            cols = tl.arange(0, cos.shape[2])[None, None, :]
            mask = inside & (cols < HALF)
            first = tl.load(source + cols, mask=mask).to(tl.float32)
            second = tl.load(source + HALF + cols, mask=mask).to(tl.float32)
            tl.store(target + cols, first * cos - second * sin, mask=mask)
            tl.store(target + HALF + cols, second * cos + first * sin, mask=mask)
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
    length: tl.tensor, steps: tl.tensor, INVERSE: tl.constexpr, HALF: tl.constexpr, CHANNELS: tl.constexpr,
    REST: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), batch.to(tl.int64) * steps, tl.num_programs(0)):
        sequence = tl.cast(tile, tl.int64) // steps
        position = ((tile - sequence * steps) * ROWS + tl.arange(0, ROWS))[:, None, None]
        cols = tl.arange(0, BLOCK)[None, None, :]
        at, mask = sequence * table_batch + position * table_position + cols, (position < length) & (cols < HALF)
        c, s = tl.load(cos + at, mask=mask).to(tl.float32), tl.load(sin + at, mask=mask).to(tl.float32)
        if INVERSE:
            s = -s
        _rotate(
            q, q_batch, q_head, q_position, new_q, new_q_head, new_q_position, q_heads,
            sequence, position, length, c, s, HALF, CHANNELS, REST, Q_HEADS,
        )
        _rotate(
            k, k_batch, k_head, k_position, new_k, new_k_head, new_k_position, k_heads,
            sequence, position, length, c, s, HALF, CHANNELS, REST, K_HEADS,
        )
