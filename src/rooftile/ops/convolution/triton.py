"""The Triton kernels.

With up to four taps, each row of a tile walks along its own run of tokens, and keeps the last three in registers, so
each element is loaded once. Names that end in a digit belong to the token that many steps back. Longer filters load a
tile once for each tap, and rely on the cache.

A token's `place` is its position in its document. It is negative for a token that contributes to no result. Terms from
other documents are masked with `where`, since a NaN would survive a multiplication by zero.
"""

import triton
import triton.language as tl

from rooftile.ops.convolution import plans
from rooftile.ops.norm import triton as norm
from rooftile.tiles import triton as tiles

_sum_partials = norm._sum_partials
_HALO = tl.constexpr(plans.WINDOW - 1)
_SIZES = ["tokens", "length", "run", "groups"]


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    # A squared rsqrt takes half the instructions of a division.
    root = tl.rsqrt(1 + tiles.exp(-z))
    return root * root


@triton.jit
def _silu_slope(z: tl.tensor) -> tl.tensor:
    sigmoid = _sigmoid(z)
    return sigmoid + sigmoid * (z - z * sigmoid)


@triton.jit
def _columns(
    block: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr, VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cols = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return cols, cols < channels // VEC * VEC


@triton.jit
def _by_channel(values: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    if values is None:
        loaded = tl.zeros(at.shape, tl.float32)
    else:
        loaded = tl.load(values + at, mask=live).to(tl.float32)
    return loaded


@triton.jit
def _tap(weight: tl.tensor, cols: tl.tensor, live: tl.tensor, BACK: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    """Load the weights that multiply the token `BACK` steps back, or zeros if the filter is shorter than that."""
    if BACK < TAPS:
        tap = _by_channel(weight, cols * TAPS + (TAPS - 1 - BACK), live)
    else:
        tap = tl.zeros(cols.shape, tl.float32)
    return tap


@triton.jit
def _added(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, place: tl.tensor, BACK: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    """Return `total + a * b` where both the filter and the document extend `BACK` steps back, and otherwise `total`."""
    if BACK < TAPS:
        total = tl.where(place >= BACK, total + a * b, total)
    return total


@triton.jit
def _leave(partials: tl.tensor, at: tl.tensor, live: tl.tensor, tile: tl.tensor) -> None:
    if partials is not None:
        tl.store(partials + at, tl.sum(tile, 0)[None, :], mask=live)


@triton.jit
def _position(positions: tl.tensor, row: tl.tensor, in_row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load each token's position, or use `in_row` (its index in its sequence) if `positions` is None.

    Masked lanes are undefined.
    """
    if positions is None:
        position = tl.minimum(in_row, 2**31 - 1).to(tl.int32)
    else:
        position = tl.load(positions + row, mask=mask)
    return position


@triton.jit
def _place(positions: tl.tensor, row: tl.tensor, tokens: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.where(row < tokens, _position(positions, row, row % length, row < tokens), -1)


@triton.jit
def _runs(
    group: tl.tensor, tokens: tl.tensor, length: tl.tensor, run: tl.tensor, BEYOND: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locate each row's walk, which starts `_HALO` tokens before its run and ends `BEYOND` tokens after it.

    Return the walk's first token, that token's index in its sequence, and the range of steps that lie within the batch.
    """
    start = (group * ROWS + tl.arange(0, ROWS)[:, None]) * run - _HALO
    begin, end = tl.maximum(-start, 0), tl.maximum(tl.minimum(tokens - start, _HALO + run + BEYOND), 0)
    return start, (start + _HALO * tl.cast(length, tl.int64)) % length, begin.to(tl.int32), end.to(tl.int32)


@triton.jit
def _along(
    x: tl.tensor, stride: tl.tensor, start: tl.tensor, cols: tl.tensor, step: tl.tensor, VEC: tl.constexpr
) -> tl.tensor:
    """Return the addresses at a step of the walk, summed so that only the last, scalar term changes with the step."""
    stride = tl.cast(stride // VEC * VEC, tl.int64)
    return x + (start * stride + cols) + step * stride


@triton.jit
def _no_tokens(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return three separate tiles of zeros.

    If they were one value, Triton 3.6 would find that `x3 = x2` changes nothing, and not carry `x3` through the loop.
    """
    return tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)


@triton.jit(do_not_specialize=_SIZES)
def _convolve(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, channels: tl.tensor, run: tl.tensor, groups: tl.tensor, TAPS: tl.constexpr,
    SILU: tl.constexpr, UNROLL: tl.constexpr, STAGES: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(tl.cast(channels, tl.int64), BLOCK)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        cols, live = _columns(task % blocks, channels, BLOCK, VEC)
        start, in_row, begin, end = _runs(task // blocks, tokens, length, run, 0, ROWS)
        w0, w1 = _tap(weight, cols, live, 0, TAPS), _tap(weight, cols, live, 1, TAPS)
        w2, w3 = _tap(weight, cols, live, 2, TAPS), _tap(weight, cols, live, 3, TAPS)
        b = _by_channel(bias, cols, live)
        x1, x2, x3 = _no_tokens(ROWS, BLOCK)
        for turn in tl.range(0, tl.cdiv(tl.minimum(run, tokens).to(tl.int32) + _HALO, UNROLL), num_stages=STAGES):
            for i in tl.static_range(UNROLL):
                step = turn * UNROLL + i
                present = (begin <= step) & (step < end)
                place = tl.where(present, _position(positions, start + step, in_row, present), -1)
                x0 = tl.load(_along(x, x_stride, start, cols, step, VEC), mask=present & live).to(tl.float32)
                z = _added(b + w0 * x0, w1, x1, place, 1, TAPS)
                z = _added(_added(z, w2, x2, place, 2, TAPS), w3, x3, place, 3, TAPS)
                if SILU:
                    z *= _sigmoid(z)
                if positions is not None:
                    z = tl.where(place >= 0, z, 0.0)
                in_run = tiles.only_if(step >= _HALO, present)
                tl.store(_along(out, channels, start, cols, step, VEC), z, mask=in_run & live)
                x1, x2, x3 = x0, x1, x2
                in_row = tl.where(in_row + 1 < length, in_row + 1, 0)


@triton.jit(do_not_specialize=_SIZES)
def _convolve_backward(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    positions: tl.tensor, d_input: tl.tensor, weight_partials: tl.tensor, bias_partials: tl.tensor, tokens: tl.tensor,
    length: tl.tensor, channels: tl.tensor, run: tl.tensor, groups: tl.tensor, TAPS: tl.constexpr, SILU: tl.constexpr,
    UNROLL: tl.constexpr, STAGES: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write all the gradients. A token's is complete three steps later, so each walk goes that far beyond its run."""
    blocks = tl.cdiv(tl.cast(channels, tl.int64), BLOCK)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        cols, live = _columns(task % blocks, channels, BLOCK, VEC)
        start, in_row, begin, end = _runs(task // blocks, tokens, length, run, _HALO, ROWS)
        w0, w1 = _tap(weight, cols, live, 0, TAPS), _tap(weight, cols, live, 1, TAPS)
        w2, w3 = _tap(weight, cols, live, 2, TAPS), _tap(weight, cols, live, 3, TAPS)
        b = _by_channel(bias, cols, live)
        zeros = tl.zeros([ROWS, BLOCK], tl.float32)
        x1, x2, x3 = _no_tokens(ROWS, BLOCK)
        dx1, dx2, dx3 = _no_tokens(ROWS, BLOCK)
        dw0, dw1, dw2, dw3, db = zeros, zeros, zeros, zeros, zeros
        for turn in tl.range(0, tl.cdiv(tl.minimum(run, tokens).to(tl.int32) + 2 * _HALO, UNROLL), num_stages=STAGES):
            for i in tl.static_range(UNROLL):
                step = turn * UNROLL + i
                present = (begin <= step) & (step < end)
                place = tl.where(present, _position(positions, start + step, in_row, present), -1)
                x0 = tl.load(_along(x, x_stride, start, cols, step, VEC), mask=present & live).to(tl.float32)
                dz = tl.load(_along(grad, grad_stride, start, cols, step, VEC), mask=present & live).to(tl.float32)
                if SILU:
                    z = _added(b + w0 * x0, w1, x1, place, 1, TAPS)
                    dz *= _silu_slope(_added(_added(z, w2, x2, place, 2, TAPS), w3, x3, place, 3, TAPS))
                if d_input is not None:
                    finished = tiles.only_if(step >= 2 * _HALO, step < tl.minimum(end, _HALO + run) + _HALO) & live
                    dx = _added(dx3, w3, dz, place, 3, TAPS)
                    tl.store(_along(d_input, channels, start - _HALO, cols, step, VEC), dx, mask=finished)
                dx3, dx2 = _added(dx2, w2, dz, place, 2, TAPS), _added(dx1, w1, dz, place, 1, TAPS)
                dx1 = tl.where(place >= 0, w0 * dz, 0.0)
                # Count only this run's tokens, since the neighbouring runs count theirs.
                own = tl.where((step >= _HALO) & (step < _HALO + run), place, -1)
                dw0, dw1 = _added(dw0, x0, dz, own, 0, TAPS), _added(dw1, x1, dz, own, 1, TAPS)
                dw2, dw3 = _added(dw2, x2, dz, own, 2, TAPS), _added(dw3, x3, dz, own, 3, TAPS)
                db = tl.where(own >= 0, db + dz, db)
                x1, x2, x3 = x0, x1, x2
                in_row = tl.where(in_row + 1 < length, in_row + 1, 0)
        at = task // blocks * channels + cols
        _leave(bias_partials, at, live, db)
        _leave(weight_partials, at * TAPS + (TAPS - 1), live, dw0)
        if TAPS > 1:
            _leave(weight_partials, at * TAPS + (TAPS - 2), live, dw1)
        if TAPS > 2:
            _leave(weight_partials, at * TAPS + (TAPS - 3), live, dw2)
        if TAPS > 3:
            _leave(weight_partials, at * TAPS + (TAPS - 4), live, dw3)


@triton.jit(do_not_specialize=[*_SIZES, "taps"])
def _long_sums(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    positions: tl.tensor, out: tl.tensor, tokens: tl.tensor, length: tl.tensor, channels: tl.tensor, run: tl.tensor,
    groups: tl.tensor, taps: tl.tensor, SILU: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write a long filter's output, or if `grad` is given, the gradient of the pre-activation sums."""
    blocks = tl.cdiv(tl.cast(channels, tl.int64), BLOCK)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        cols, live = _columns(task % blocks, channels, BLOCK, VEC)
        for step in range(0, run, ROWS):
            row = task // blocks * run + step + tl.arange(0, ROWS)[:, None]
            mask, place = (row < tokens) & live, _place(positions, row, tokens, length)
            z = tl.zeros([ROWS, BLOCK], tl.float32) + _by_channel(bias, cols, live)
            for back in range(taps):
                earlier = tiles.load_tile(x, x_stride, row - back, cols, mask & (row >= back), VEC, None)
                z += tl.where(place >= back, earlier * _by_channel(weight, cols * taps + (taps - 1 - back), live), 0.0)
            if grad is not None:
                z = _silu_slope(z) * tiles.load_tile(grad, grad_stride, row, cols, mask, VEC, None)
            elif SILU:
                z *= _sigmoid(z)
            tiles.store_tile(out, channels, row, cols, mask, VEC, tl.where(place >= 0, z, 0.0))


@triton.jit(do_not_specialize=[*_SIZES, "taps"])
def _long_gradients(
    x: tl.tensor, x_stride: tl.tensor, d_sums: tl.tensor, d_stride: tl.tensor, weight: tl.tensor, positions: tl.tensor,
    d_input: tl.tensor, weight_partials: tl.tensor, bias_partials: tl.tensor, tokens: tl.tensor, length: tl.tensor,
    channels: tl.tensor, run: tl.tensor, groups: tl.tensor, taps: tl.tensor, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(tl.cast(channels, tl.int64), BLOCK)
    for task in range(tiles.program(), groups * blocks, tl.num_programs(0)):
        cols, live = _columns(task % blocks, channels, BLOCK, VEC)
        first, at = task // blocks * run + tl.arange(0, ROWS)[:, None], task // blocks * channels + cols
        if d_input is not None:
            for step in range(0, run, ROWS):
                dx = tl.zeros([ROWS, BLOCK], tl.float32)
                for back in range(taps):
                    row = first + step + back
                    place = _place(positions, row, tokens, length)
                    dz = tiles.load_tile(d_sums, d_stride, row, cols, (row < tokens) & live, VEC, None)
                    dx += tl.where(place >= back, dz * _by_channel(weight, cols * taps + (taps - 1 - back), live), 0.0)
                tiles.store_tile(d_input, channels, first + step, cols, (first + step < tokens) & live, VEC, dx)
        if weight_partials is not None:
            for back in range(taps):
                dw = tl.zeros([ROWS, BLOCK], tl.float32)
                for step in range(0, run, ROWS):
                    row = first + step
                    mask, place = (row < tokens) & live, _place(positions, row, tokens, length)
                    dz = tiles.load_tile(d_sums, d_stride, row, cols, mask, VEC, None)
                    earlier = tiles.load_tile(x, x_stride, row - back, cols, mask & (row >= back), VEC, None)
                    dw += tl.where(place >= back, dz * earlier, 0.0)
                _leave(weight_partials, at * taps + (taps - 1 - back), live, dw)
        if bias_partials is not None:
            db = tl.zeros([ROWS, BLOCK], tl.float32)
            for step in range(0, run, ROWS):
                row = first + step
                dz = tiles.load_tile(d_sums, d_stride, row, cols, (row < tokens) & live, VEC, None)
                db += tl.where(_place(positions, row, tokens, length) >= 0, dz, 0.0)
            _leave(bias_partials, at, live, db)
