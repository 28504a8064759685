"""The Triton kernels. A group is a matrix with a row for each channel. A program reads it twice, then from L2."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit
def _by_channel(vector: tl.tensor, first: tl.tensor, row: tl.tensor, rows: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.full(row.shape, FILL, tl.float32)
    else:
        values = tl.where(row < rows, tl.load(vector + first + row, mask=row < rows).to(tl.float32), FILL)
    return values


@triton.jit(do_not_specialize=["count", "groups", "rows"])
def _group_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, statistics: tl.tensor, count: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks, size = tl.cdiv(width, BLOCK), tl.cast(rows, tl.int64) * (width // VEC * VEC)
    for group in range(tiles.program(), count, tl.num_programs(0)):
        start, first = group * size, group % groups * rows
        # Sums are taken about the first tile's mean. About zero, the variance would cancel.
        row0, cols0, mask0 = tiles.place(0, 0, rows, width, ROWS, BLOCK, VEC)
        near = tl.sum(tiles.load_tile(x + start, width, row0, cols0, mask0, VEC))
        near /= tl.minimum(rows, ROWS) * tl.minimum(width, BLOCK)
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        squares = total
        for tile in range(0, tiles.tile_count(rows, blocks, ROWS)):
            row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
            v = tl.where(mask, tiles.load_tile(x + start, width, row, cols, mask, VEC, None) - near, 0.0)
            total += v
            squares += v * v
        drift = tl.sum(total) / size
        mean, r = near + drift, tl.rsqrt(tl.abs(tl.sum(squares) / size - drift * drift) + eps)
        tl.store(statistics + 2 * group, mean)
        tl.store(statistics + 2 * group + 1, r)
        for tile in range(0, tiles.tile_count(rows, blocks, ROWS)):
            row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
            v = tiles.load_tile(x + start, width, row, cols, mask, VEC, None) - mean
            y = v * (r * _by_channel(weight, first, row, rows, 1.0)) + _by_channel(bias, first, row, rows, 0.0)
            tiles.store_tile(out + start, width, row, cols, mask, VEC, y)


@triton.jit(do_not_specialize=["count", "groups", "rows"])
def _group_backward(
    x: tl.tensor, grad: tl.tensor, weight: tl.tensor, statistics: tl.tensor, d_input: tl.tensor, shares: tl.tensor,
    count: tl.tensor, groups: tl.tensor, rows: tl.tensor, width: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`shares` gets each sample's part of each channel's two gradients."""
    blocks, size = tl.cdiv(width, BLOCK), tl.cast(rows, tl.int64) * (width // VEC * VEC)
    for group in range(tiles.program(), count, tl.num_programs(0)):
        start, first = group * size, group % groups * rows
        mean, r = tl.load(statistics + 2 * group), tl.load(statistics + 2 * group + 1)
        along = tl.zeros([ROWS, 1], tl.float32)
        total = along
        for step in range(0, tl.cdiv(rows, ROWS)):
            weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
            bias_sum = weight_sum
            for block in range(0, blocks):
                row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
                g = tiles.load_tile(grad + start, width, row, cols, mask, VEC)
                weight_sum += g * (tiles.load_tile(x + start, width, row, cols, mask, VEC) - mean)
                bias_sum += g
            channel = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
            d_weight, d_bias = tl.sum(weight_sum, 1)[:, None] * r, tl.sum(bias_sum, 1)[:, None]
            tl.store(shares + 2 * (group * rows + channel), d_weight, mask=channel < rows)
            tl.store(shares + 2 * (group * rows + channel) + 1, d_bias, mask=channel < rows)
            w = _by_channel(weight, first, channel, rows, 1.0)
            along += d_weight * w
            total += d_bias * w
        if d_input is not None:
            slope, level = tl.sum(along) * r / size, tl.sum(total) / size
            for tile in range(0, tiles.tile_count(rows, blocks, ROWS)):
                row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
                g = tiles.load_tile(grad + start, width, row, cols, mask, VEC, None)
                v = tiles.load_tile(x + start, width, row, cols, mask, VEC, None) - mean
                d = r * (g * _by_channel(weight, first, row, rows, 1.0) - level - v * slope)
                tiles.store_tile(d_input + start, width, row, cols, mask, VEC, d)
