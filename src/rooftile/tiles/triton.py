"""Device functions shared by the Triton kernels."""

import triton
import triton.language as tl

from rooftile.runtime import layout

ALIGN = tl.constexpr(layout.ALIGN)
LOG2E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(float("-inf"))
# GELU's tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
# A running maximum starts here, not at -inf, so that a block of -inf gives exp(-inf) and not exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def program() -> tl.tensor:
    """Return this program's index in 64 bits, so that offsets derived from it are 64-bit too."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & condition` for a scalar condition. With `&`, Triton 3.9's interpreter would give integers."""
    return tl.where(condition, mask, False)


@triton.jit
def row_start(starts: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return the offset at which a row starts: `starts[row]`, or `row * stride` if `starts` is None."""
    if starts is None:
        start = tl.cast(row, tl.int64) * stride
    else:
        start = tl.load(starts + row)
    return start


@triton.jit
def aligned(offset: tl.tensor) -> tl.tensor:
    """Round `offset` down to a multiple of `ALIGN`, in a way that tells the compiler that it is aligned."""
    return offset // ALIGN * ALIGN


@triton.jit
def split_row(start: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Split an unaligned row into an aligned body, which gets wide loads, and the few columns on either side.

    Return the body's first column, its length, and the other columns' indices. Only indices below `width` are valid.
    """
    head = tl.minimum(-start & (ALIGN - 1), width).to(tl.int32)
    length = aligned(width - head)
    lanes = tl.arange(0, 2 * ALIGN)
    return head, length, tl.where(lanes < head, lanes, lanes + length)


@triton.jit
def load_columns(row: tl.tensor, cols: tl.tensor, col_stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load columns of a row in fp32. Masked lanes are undefined, because not every device honours a fill value."""
    return tl.load(row + cols.to(tl.int64) * col_stride, mask=mask).to(tl.float32)


@triton.jit
def tile_count(rows: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.cast(rows, tl.int64), ROWS) * blocks


@triton.jit
def place(
    step: tl.tensor, block: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    VEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the rows, columns and mask of the tile that is `step` tiles down and `block` tiles across.

    `VEC` is the vector width that `layout.strided` returns.
    """
    row = tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, cols, (row < rows) & (cols < width // VEC * VEC)


@triton.jit
def load_tile(
    x: tl.tensor, stride: tl.tensor, row: tl.tensor, cols: tl.tensor, mask: tl.tensor, VEC: tl.constexpr,
    FILL: tl.constexpr = 0.0,
) -> tl.tensor:
    """Load a tile in fp32, with `FILL` in its masked lanes unless `FILL` is None.

    The fill is applied after the load, because not every device honours a load's own fill value.
    """
    tile = tl.load(x + row * (stride // VEC * VEC) + cols, mask=mask).to(tl.float32)
    if FILL is not None:
        tile = tl.where(mask, tile, FILL)
    return tile


@triton.jit
def store_tile(
    out: tl.tensor, width: tl.tensor, row: tl.tensor, cols: tl.tensor, mask: tl.tensor, VEC: tl.constexpr,
    value: tl.tensor,
) -> None:
    """Write a tile of a dense output, unless the output is None."""
    if out is not None:
        tl.store(out + row * (width // VEC * VEC) + cols, value, mask=mask)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def sigmoid_gate(x: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the sigmoid s for which SiLU or tanh GELU equals x * s, and the derivative of x * s."""
    if GELU:
        k, k_slope = x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x
    else:
        k, k_slope = x, 1.0
    sigmoid = 1 / (1 + exp(-k))
    return sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * k_slope


@triton.jit
def tanh_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return tanh and its derivative, to fp32 accuracy and without libdevice."""
    half_exp = tl.exp2(x * (2 * LOG2E) - 1)
    # A squared rsqrt takes half the instructions of a division.
    r = tl.rsqrt(0.5 + half_exp)
    below_one = r * r
    # The slope is (1 - tanh) * (1 + tanh). Each factor is computed in a form that avoids cancellation.
    slope = below_one * tl.where(x < 0, 2 * half_exp * below_one, 2 - below_one)
    # The exponential form loses precision near 0, so a series is used there.
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.09, series, 1 - below_one), slope


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return tanh_and_slope(x)[0]


@triton.jit
def softmax_start(LANES: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the initial state of an online softmax: a running maximum and sum for each group of adjacent lanes.

    A group is one thread's 16-byte load. Its lanes share a rescaling, so an element costs little over one exponential.
    """
    return tl.full([LANES // GROUP], LOWEST, tl.float32), tl.zeros([LANES // GROUP], tl.float32)


@triton.jit
def softmax_update(peak: tl.tensor, total: tl.tensor, z: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Add `z` to an online softmax's state. `z` has the state's shape plus `AXIS`, which runs within each group."""
    higher = tl.maximum(peak, tl.max(z, AXIS))
    return higher, total * exp(peak - higher) + tl.sum(exp(z - tl.expand_dims(higher, AXIS)), AXIS)


@triton.jit
def softmax_finish(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the maximum over all groups, and the sum of exp(z - maximum)."""
    highest = tl.maximum(tl.max(peak, 0), LOWEST)
    return highest, tl.sum(total * exp(peak - highest), 0)


@triton.jit
def softmax_join(
    peak: tl.tensor, total: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Combine the finished states of two parts of a row."""
    higher = tl.maximum(peak, other_peak)
    return higher, total * exp(peak - higher) + other_total * exp(other_peak - higher)


@triton.jit
def bounded(width: tl.tensor, LIVE: tl.constexpr) -> tl.tensor:
    """Return `width`, bounded by `LIVE` (from `tiling.live_lanes`) so that the compiler drops the unused lanes."""
    if LIVE:
        width = tl.minimum(width, LIVE)
    return width
