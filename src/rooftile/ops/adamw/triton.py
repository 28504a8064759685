"""The Triton kernels. Each row of a tile is one group of adjacent elements. `rounding.py` has the same formulas."""

import triton
import triton.language as tl

from rooftile.ops.adamw import operands
from rooftile.ops.adamw.table import TableColumn
from rooftile.tiles import triton as tiles

COLUMNS = tl.constexpr(len(TableColumn))
AT_WEIGHT, AT_GRAD, AT_STEPS, AT_FIRST, AT_SECOND = (tl.constexpr(int(x)) for x in list(TableColumn)[:5])
AT_FIRST_SCALES, AT_SECOND_SCALES, AT_COMPENSATION = (tl.constexpr(int(x)) for x in list(TableColumn)[5:8])
AT_NUMBER, AT_SIZE, AT_CHUNKS_BEFORE = (tl.constexpr(int(x)) for x in list(TableColumn)[8:])
FIRST_CODES, SECOND_CODES = tl.constexpr(1.0 * operands.FIRST_CODES), tl.constexpr(1.0 * operands.SECOND_CODES)
PARTS = tl.constexpr(1.0 * operands.PARTS)
TINY = tl.constexpr(2.0**-126)
WEIGHT_STRIDE, FIRST_STRIDE, SECOND_STRIDE = (tl.constexpr(x) for x in operands.NOISE_STRIDES)
#: Adding this to a small number rounds it to a whole one, which is then in the sum's low bits. That takes an eighth of
#: the time of a conversion.
ROUNDER = tl.constexpr(1.5 * 2.0**23)


@triton.jit
def _find(
    table: tl.tensor, tensors: tl.tensor, chunk: tl.tensor, ALIGNED: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a chunk's row of the table, its first element, and the count of its elements."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * COLUMNS + AT_CHUNKS_BEFORE) <= chunk
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    row = table + low * COLUMNS
    start = (chunk - tl.load(row + AT_CHUNKS_BEFORE)) * CHUNK
    size = tl.minimum(tl.load(row + AT_SIZE) - start, CHUNK).to(tl.int32)
    if ALIGNED:
        size = size // 16 * 16
    return row, start, size


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["tensors", "chunks"])
def _adamw_squares(
    table: tl.tensor, tensors: tl.tensor, chunks: tl.tensor, sums: tl.tensor, GRAD: tl.constexpr, ALIGNED: tl.constexpr,
    TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    places = tl.arange(0, TILES * ROWS * BLOCK)
    for chunk in range(tiles.program(), chunks, tl.num_programs(0)):
        row, start, size = _find(table, tensors, chunk, ALIGNED, TILES * ROWS * BLOCK)
        grad = tl.load(_pointer(row + AT_GRAD, GRAD, ALIGNED) + start + places, places < size, 0.0).to(tl.float32)
        tl.store(sums + chunk, tl.sum(grad * grad))


@triton.jit(do_not_specialize=["tensors"])
def _adamw_count(
    table: tl.tensor, tensors: tl.tensor, skip: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for first in range(tiles.program() * ROWS, tensors, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        steps = tl.load(table + rows * COLUMNS + AT_STEPS, rows < tensors, 0).to(tl.pointer_type(tl.float32))
        counted = tl.load(steps, rows < tensors) + (1.0 if skip is None else tl.where(tl.load(skip) == 0, 1.0, 0.0))
        # If there are more threads than rows, several threads hold each row. All must read before any writes.
        tl.debug_barrier()
        tl.store(steps, counted, rows < tensors)


@triton.jit
def _bias(exponent: tl.tensor) -> tl.tensor:
    """Return `1 - exp(exponent)`, by its series where that difference would cancel."""
    x = exponent
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _over(x: tl.tensor, divisor: tl.tensor, ROUGHLY: tl.constexpr) -> tl.tensor:
    """Divide by a positive number. A squared rsqrt takes half the instructions, and is two bits less exact."""
    root = tl.rsqrt(divisor)
    return x * root * root if ROUGHLY else x / divisor


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _uniform(
    places: tl.tensor, start: tl.tensor, seed: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:
    """Return a uniform random number between 1 and 2 for each place of a chunk."""
    phases = places.to(tl.uint32) * STRIDE + (start.to(tl.uint32) * STRIDE + _mixed(seed + STRIDE))
    return (phases & (2**23 - 2 ** (23 - BITS)) | (0x3F800000 + 2 ** (22 - BITS))).to(tl.float32, bitcast=True)


@triton.jit
def _spacing(x: tl.tensor, SMALLEST: tl.constexpr, EPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the distance between the 16-bit values around x, and its exact inverse."""
    binade = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), SMALLEST)
    inverse = (0x7F000000 - binade.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return binade * EPS, inverse * (1.0 / EPS)


@triton.jit
def _byte(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (x + ROUNDER).to(tl.int32, bitcast=True).to(DTYPE)


@triton.jit
def _at_random(x: tl.tensor, uniform: tl.tensor, SMALLEST: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    spacing, inverse = _spacing(x, SMALLEST, EPS)
    return (x * inverse + (uniform - 1.5) + ROUNDER - ROUNDER) * spacing


@triton.jit
def _power(codes: tl.tensor, SECOND: tl.constexpr) -> tl.tensor:
    square = codes * tl.abs(codes)
    return square * square if SECOND else square


@triton.jit
def _encoded(x: tl.tensor, uniform: tl.tensor, SECOND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.max(tl.abs(x), 1, keep_dims=True)
    powers = tl.abs(x) * (1.0 / tl.maximum(scales, TINY)) * (SECOND_CODES**4 if SECOND else FIRST_CODES**2)
    roots = tl.sqrt(tl.sqrt(powers)) if SECOND else tl.sqrt(powers)
    lower = tl.minimum(roots - 0.5 + ROUNDER - ROUNDER, (SECOND_CODES if SECOND else FIRST_CODES) - 1)
    below = _power(lower, SECOND)
    gap = _power(lower + 1, SECOND) - below if SECOND else 2 * lower + 1
    rises = powers > below + (uniform - 1) * gap
    if SECOND:
        codes = _byte(tl.where(rises | (lower == 0) & (x > 0), lower + 1, lower), tl.uint8)
    else:
        codes = tl.where(rises, lower + 1, lower)
        codes = _byte(tl.where(x < 0, -codes, codes), tl.int8)
    return codes, scales


@triton.jit(do_not_specialize=["tensors", "chunks"])
def _adamw(
    table: tl.tensor, tensors: tl.tensor, chunks: tl.tensor, factor: tl.tensor, skip: tl.tensor,
    lr_on_device: tl.tensor, lr: tl.tensor, first_share: tl.tensor, first_log: tl.tensor, second_beta: tl.tensor,
    second_share: tl.tensor, second_log: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor, WEIGHT: tl.constexpr,
    GRAD: tl.constexpr, SMALLEST: tl.constexpr, EPS: tl.constexpr, NOISE_BITS: tl.constexpr, AT_RANDOM: tl.constexpr,
    SCALED: tl.constexpr, COMPENSATED: tl.constexpr, ALIGNED: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply an AdamW step that `_adamw_count` has already counted. `*_share` is 1 - beta and `*_log` is log(beta)."""
    if lr_on_device is not None:
        lr = tl.load(lr_on_device).to(tl.float32)
    if skip is not None:
        chunks = tl.where(tl.load(skip) == 0, chunks, 0)
    multiplier = 1.0 if factor is None else tl.load(factor)
    for chunk in range(tiles.program(), chunks, tl.num_programs(0)):
        row, start, size = _find(table, tensors, chunk, ALIGNED, TILES * ROWS * BLOCK)
        weights = _pointer(row + AT_WEIGHT, WEIGHT, ALIGNED) + start
        grads = _pointer(row + AT_GRAD, GRAD, ALIGNED) + start
        firsts = _pointer(row + AT_FIRST, tl.int8 if SCALED else WEIGHT, ALIGNED) + start
        seconds = _pointer(row + AT_SECOND, tl.uint8 if SCALED else WEIGHT, ALIGNED) + start
        first_scales = _pointer(row + AT_FIRST_SCALES, tl.float32, False) + start // BLOCK
        second_scales = _pointer(row + AT_SECOND_SCALES, tl.float32, False) + start // BLOCK
        compensations = _pointer(row + AT_COMPENSATION, tl.int8, ALIGNED) + start
        steps = tl.load(_pointer(row + AT_STEPS, tl.float32, False))
        rate, unbiasing = lr / _bias(steps * first_log), 1.0 / tl.sqrt(_bias(steps * second_log))
        seed = _mixed(_mixed(steps.to(tl.uint32)) + tl.load(row + AT_NUMBER).to(tl.uint32))
        for tile in range(tl.cdiv(size, ROWS * BLOCK)):
            groups = tile * ROWS + tl.arange(0, ROWS)[:, None]
            places = groups * BLOCK + tl.arange(0, BLOCK)[None, :]
            mask, has_group = places < size, groups * BLOCK < size
            grad = tl.load(grads + places, mask, 0.0).to(tl.float32) * multiplier
            weight = tl.load(weights + places, mask, 0.0).to(tl.float32)
            first = tl.load(firsts + places, mask, 0).to(tl.float32)
            second = tl.load(seconds + places, mask, 0).to(tl.float32)
            if SCALED:
                first = _power(first, False) * (tl.load(first_scales + groups, has_group, 0.0) * FIRST_CODES**-2)
                second = _power(second, True) * SECOND_CODES**-4 * tl.load(second_scales + groups, has_group, 0.0)
            if COMPENSATED:
                parts = tl.load(compensations + places, mask, 0).to(tl.float32)
                weight += parts * (_spacing(weight, SMALLEST, EPS)[0] * (1.0 / PARTS))

            first += (grad - first) * first_share
            second = second * second_beta + grad * grad * second_share
            weight = weight * (1 - lr * weight_decay) - _over(rate * first, tl.sqrt(second) * unbiasing + eps, SCALED)

            for_weight = _uniform(places, start, seed, WEIGHT_STRIDE, NOISE_BITS)
            for_first = _uniform(places, start, seed, FIRST_STRIDE, NOISE_BITS)
            for_second = _uniform(places, start, seed, SECOND_STRIDE, NOISE_BITS)
            if COMPENSATED:
                nearest = weight.to(WEIGHT).to(tl.float32)
                parts = (weight - nearest) * _spacing(nearest, SMALLEST, EPS)[1] * PARTS
                tl.store(compensations + places, _byte(parts + (for_weight - 1.5), tl.int8), mask)
            elif AT_RANDOM:
                weight = _at_random(weight, for_weight, SMALLEST, EPS)
            tl.store(weights + places, weight.to(WEIGHT), mask)
            if SCALED:
                first_codes, first_scale = _encoded(first, for_first, False)
                second_codes, second_scale = _encoded(second, for_second, True)
                # All of a group's threads must read its old scales before one of them writes the new ones.
                tl.debug_barrier()
                tl.store(firsts + places, first_codes, mask)
                tl.store(seconds + places, second_codes, mask)
                tl.store(first_scales + groups, first_scale, has_group)
                tl.store(second_scales + groups, second_scale, has_group)
            else:
                if AT_RANDOM:
                    first = _at_random(first, for_first, SMALLEST, EPS)
                    second = _at_random(second, for_second, SMALLEST, EPS)
                tl.store(firsts + places, first.to(WEIGHT), mask)
                tl.store(seconds + places, second.to(WEIGHT), mask)
