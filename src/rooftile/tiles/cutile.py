"""Device functions shared by the cuTile kernels. Most have a namesake in `triton.py`, which explains them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.layout import ALIGN

LOG2E = 1.4426950408889634
NEG_INF = float("-inf")
LOWEST = -3.4028234663852886e38


def for_each(count: Tile, work: Callable[[Tile], None]) -> None:
    """Share `count` tasks among the programs. The compiler would unroll a `for` loop that mostly runs once."""
    task = ct.astype(ct.bid(0), ct.int64)
    while task < count:
        work(task)
        task += ct.num_blocks(0)


def divide(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Return the quotient and remainder of non-negative integers. Signed division would add code to round down."""
    quotient = ct.astype(ct.astype(a, ct.uint64) // ct.astype(b, ct.uint64), ct.int64)
    return quotient, a - quotient * b


def lanes(size: int) -> Tile:
    return ct.arange(size, dtype=ct.int32)


def wide(x: Tile) -> Tile:
    return ct.astype(x, ct.float32)


def short(x: Tile) -> Tile:
    return ct.astype(x, ct.int32)


def rounded(x: Tile, dtype: Any) -> Tile:
    return wide(ct.astype(x, dtype))


def aligned(offset: Tile, multiple: int = ALIGN) -> Tile:
    """Round `offset` down to a multiple, in a way that tells the compiler that it is aligned."""
    return ct.assume_divisible_by(offset & -multiple, multiple)


def read(x: Array, at: Tile, mask: Tile = None, fill: float = 0) -> Tile:
    return x.get_raw_memory().load_offset(at, mask=mask, padding_value=fill)


def load(x: Array, at: Tile, mask: Tile = None, fill: float = 0) -> Tile:
    return wide(read(x, at, mask, fill))


def store(out: Array | None, at: Tile, value: Tile, mask: Tile = None) -> None:
    if out is not None:
        out.get_raw_memory().store_offset(at, ct.astype(value, out.dtype), mask=mask)


def row_start(starts: Array | None, stride: Tile, row: Tile) -> Tile:
    return row * stride if starts is None else read(starts, row)


def split_row(start: Tile, width: Tile) -> tuple[Tile, Tile, Tile]:
    head = short(ct.minimum(-start & (ALIGN - 1), width))
    length, edge = aligned(width - head), lanes(2 * ALIGN)
    return head, length, ct.where(edge < head, edge, edge + length)


@dataclass(frozen=True)
class Place:
    """A tile's rows, columns and mask. `vec` is the vector width that `layout.strided` returns."""

    row: Tile
    cols: Tile
    mask: Tile
    vec: int

    def at(self, stride: Tile) -> Tile:
        return self.row * aligned(stride, self.vec) + self.cols

    def load(self, x: Array, stride: Tile, fill: float = 0) -> Tile:
        return load(x, self.at(stride), self.mask, fill)

    def store(self, out: Array | None, width: Tile, value: Tile) -> None:
        store(out, self.at(width), value, self.mask)


def place(step: Tile, block: Tile, rows: Tile, width: Tile, ROWS: int, BLOCK: int, VEC: int) -> Place:
    """Locate the tile that is `step` tiles down and `block` tiles across."""
    row, cols = ct.astype(step, ct.int64) * ROWS + lanes(ROWS)[:, None], lanes(BLOCK)[None, :]
    first = ct.astype(block, ct.int64) * BLOCK
    mask = (row < rows) & (cols < aligned(short(ct.minimum(width - first, BLOCK)), VEC))
    return Place(row, first + cols, mask, VEC)


def exp2(x: Tile) -> Tile:
    return ct.exp2(x, flush_to_zero=True)


def exp(x: Tile) -> Tile:
    return exp2(x * LOG2E)


def inverse(x: Tile) -> Tile:
    """Return 1 / x, accurate to two ulps. cuTile's own `/` rounds correctly, at several times the cost."""
    return ct.truediv(1.0, x, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True)


def tanh_and_slope(x: Tile) -> tuple[Tile, Tile]:
    half_exp = exp2(x * (2 * LOG2E) - 1)
    below_one = inverse(0.5 + half_exp)
    slope = below_one * ct.where(x < 0, 2 * half_exp * below_one, 2 - below_one)
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return ct.where(s < 0.09, series, 1 - below_one), slope


def groups(x: Array, values: Tile) -> Tile:
    """Reshape values that were loaded from `x` so that each row is one thread's 16-byte load."""
    size = 4 if x.dtype == ct.float32 else 8
    return ct.reshape(values, (values.shape[0] // size, size))


def softmax_start(shape: tuple[int, ...]) -> tuple[Tile, Tile]:
    return ct.full(shape, LOWEST, ct.float32), ct.zeros(shape, ct.float32)


def softmax_update(peak: Tile, total: Tile, z: Tile, axis: int) -> tuple[Tile, Tile]:
    """Add `z` to an online softmax's maximum and sum, which have z's shape except for a 1 along `axis`."""
    higher = ct.maximum(peak, ct.max(z, axis, keepdims=True))
    return higher, total * exp(peak - higher) + ct.sum(exp(z - higher), axis, keepdims=True)


def softmax_finish(peak: Tile, total: Tile, axis: int | None = None) -> tuple[Tile, Tile]:
    highest = ct.maximum(ct.max(peak, axis), LOWEST)
    return highest, ct.sum(total * exp(peak - highest), axis)


def softmax_join(peak: Tile, total: Tile, other_peak: Tile, other_total: Tile) -> tuple[Tile, Tile]:
    higher = ct.maximum(peak, other_peak)
    return higher, total * exp(peak - higher) + other_total * exp(other_peak - higher)
