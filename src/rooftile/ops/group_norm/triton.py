"""The Triton kernels. A group is a matrix with a row per channel. A program reads it twice, the second time from L2."""

import triton
import triton.language as tl

from rooftile.ops.norm import triton as norm
from rooftile.tiles import triton as tiles

_sum_partials = norm._sum_partials


@triton.jit
def _by_channel(vector: tl.tensor, first: tl.tensor, row: tl.tensor, rows: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.full(row.shape, FILL, tl.float32)
    else:
        values = tl.where(row < rows, tl.load(vector + first + row, mask=row < rows).to(tl.float32), FILL)
    return values


@triton.jit
def _load(x: tl.tensor, at: tl.tensor, mask: tl.tensor, AGAIN: tl.constexpr) -> tl.tensor:
    """Load in fp32, and tell the cache whether the data will be read `AGAIN`. Masked lanes are undefined."""
    return tl.load(x + at, mask=mask, eviction_policy="evict_last" if AGAIN else "evict_first").to(tl.float32)


@triton.jit
def _vector_sums(tile: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """Sum the `VEC` adjacent elements that a thread loads at once, so that an accumulator needs fewer registers."""
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // VEC, VEC]), 2)


@triton.jit(do_not_specialize=["count", "groups", "rows"])
def _group_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, statistics: tl.tensor, count: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor, STAGES: tl.constexpr, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    steps, blocks, stride = tl.cdiv(rows, ROWS), tl.cdiv(width, BLOCK), width // VEC * VEC
    size = tl.cast(rows, tl.int64) * stride
    for group in range(tiles.program(), count, tl.num_programs(0)):
        start, first = group * size, group % groups * rows
        # Subtract the first tile's mean before summing. Otherwise the variance would suffer from cancellation.
        row0, cols0, mask0 = tiles.place(0, 0, rows, width, ROWS, BLOCK, VEC)
        near = tl.sum(tl.where(mask0, _load(x + start, row0 * stride + cols0, mask0, True), 0.0))
        near /= tl.minimum(rows, ROWS) * tl.minimum(width, BLOCK)
        total = tl.zeros([ROWS, BLOCK // VEC], tl.float32)
        squares = total
        for step in range(steps):
            for block in tl.range(blocks, num_stages=STAGES):
                row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
                v = tl.where(mask, _load(x + start, row * stride + cols, mask, True) - near, 0.0)
                total += _vector_sums(v, VEC)
                squares += _vector_sums(v * v, VEC)
        # Reduce one axis at a time. Otherwise threads would hold differently rounded sums, and race to store them.
        drift = tl.sum(tl.sum(total, 1), 0) / size
        mean, r = near + drift, tl.rsqrt(tl.abs(tl.sum(tl.sum(squares, 1), 0) / size - drift * drift) + eps)
        tl.store(statistics + 2 * group, mean)
        tl.store(statistics + 2 * group + 1, r)
        for turn in range(steps):
            for block in tl.range(blocks, num_stages=STAGES):
                row, cols, mask = tiles.place(steps - 1 - turn, blocks - 1 - block, rows, width, ROWS, BLOCK, VEC)
                v = _load(x + start, row * stride + cols, mask, False) - mean
                y = v * (r * _by_channel(weight, first, row, rows, 1.0)) + _by_channel(bias, first, row, rows, 0.0)
                tl.store(out + start + row * stride + cols, y, mask=mask, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["count", "groups", "rows"])
def _group_backward(
    x: tl.tensor, grad: tl.tensor, weight: tl.tensor, statistics: tl.tensor, d_input: tl.tensor,
    weight_shares: tl.tensor, bias_shares: tl.tensor, count: tl.tensor, groups: tl.tensor, rows: tl.tensor,
    width: tl.tensor, STAGES: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the input's gradient, and each sample's contributions (`*_shares`) to the weight and bias gradients."""
    steps, blocks, stride = tl.cdiv(rows, ROWS), tl.cdiv(width, BLOCK), width // VEC * VEC
    size = tl.cast(rows, tl.int64) * stride
    for group in range(tiles.program(), count, tl.num_programs(0)):
        start, first = group * size, group % groups * rows
        mean, r = tl.load(statistics + 2 * group), tl.load(statistics + 2 * group + 1)
        along = tl.zeros([ROWS, 1], tl.float32)
        total = along
        for step in range(steps):
            weight_sum = tl.zeros([ROWS, BLOCK // VEC], tl.float32)
            bias_sum = weight_sum
            for block in tl.range(blocks, num_stages=STAGES):
                row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
                g = tl.where(mask, _load(grad + start, row * stride + cols, mask, True), 0.0)
                v = tl.where(mask, _load(x + start, row * stride + cols, mask, True) - mean, 0.0)
                weight_sum += _vector_sums(g * v, VEC)
                bias_sum += _vector_sums(g, VEC)
            channel = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
            d_weight, d_bias = tl.sum(weight_sum, 1)[:, None] * r, tl.sum(bias_sum, 1)[:, None]
            if weight_shares is not None:
                tl.store(weight_shares + group * rows + channel, d_weight, mask=channel < rows)
            if bias_shares is not None:
                tl.store(bias_shares + group * rows + channel, d_bias, mask=channel < rows)
            w = _by_channel(weight, first, channel, rows, 1.0)
            along += d_weight * w
            total += d_bias * w
        if d_input is not None:
            slope, level = tl.sum(along) * r / size, tl.sum(total) / size
            for turn in range(steps):
                for block in tl.range(blocks, num_stages=STAGES):
                    row, cols, mask = tiles.place(steps - 1 - turn, blocks - 1 - block, rows, width, ROWS, BLOCK, VEC)
                    g = _load(grad + start, row * stride + cols, mask, False)
                    v = _load(x + start, row * stride + cols, mask, False) - mean
                    d = r * (g * _by_channel(weight, first, row, rows, 1.0) - level - v * slope)
                    tl.store(d_input + start + row * stride + cols, d, mask=mask, eviction_policy="evict_first")
