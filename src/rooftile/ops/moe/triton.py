"""The Triton kernels. The sorted rows of the experts are gathered as they are loaded, and never copied."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles
from rooftile.tiles.triton_heads import dot


@triton.jit
def _reordered(order: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if order is not None:
        rows = tl.load(order + rows)
    return rows.to(tl.int64)


@triton.jit
def _add_product(
    total: tl.tensor, rows: tl.tensor, cols: tl.tensor, in_cols: tl.tensor, step: tl.tensor, depth: tl.tensor,
    DEPTH: tl.constexpr, WIDE_SUMS: tl.constexpr = False,
) -> tl.tensor:
    """Add a matmul's tile to `total`.

    `rows` and `cols` point to the first element of each row and column. A row's elements are adjacent, and a column's
    are `step` apart.
    """
    terms = tl.arange(0, DEPTH)
    left, right = rows[:, None] + terms[None, :], cols[None, :] + terms.to(tl.int64)[:, None] * step
    for done in range(0, depth, DEPTH):
        inside = terms < depth - done
        a = tl.load(left + done, mask=inside[None, :], other=0.0)
        b = tl.load(right + tl.cast(done, tl.int64) * step, mask=inside[:, None] & in_cols[None, :], other=0.0)
        total = tl.dot(a, b, total, max_num_imprecise_acc=DEPTH) if WIDE_SUMS else dot(a, b, total)
    return total


@triton.jit
def _of_gate(
    gate: tl.tensor, alpha: tl.tensor, limit: tl.tensor, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gate's activation and its derivative. The clamp uses `where`, which unlike `minimum` keeps a NaN."""
    x = gate
    if limit is not None:
        x = tl.where(gate > limit, limit, gate)
    if FUNCTION == "relu_squared":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = alpha * positive * positive, 2 * alpha * positive
    else:
        sigmoid, slope = tiles.sigmoid_gate(alpha * x, FUNCTION == "gelu_tanh")
        value = x * sigmoid
    if limit is not None:
        slope = tl.where(gate > limit, 0.0, slope)
    return value, slope


@triton.jit
def _of_up(up: tl.tensor, limit: tl.tensor, up_offset: tl.tensor) -> tl.tensor:
    if limit is not None:
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return up + up_offset


@triton.jit
def _kept(x: tl.tensor, limit: tl.tensor, BOTH_SIDES: tl.constexpr) -> tl.tensor:
    """Replace values beyond the limit with infinities, since rounding could put them on it and give them a gradient."""
    if limit is not None:
        x = tl.where((tl.abs(x) if BOTH_SIDES else x) > limit, x * -tiles.NEG_INF, x)
    return x


@triton.jit
def _store(
    x: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, left: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    """Store a tile in the given rows of a contiguous matrix, from column `left` on. Do nothing if `x` is None."""
    if x is not None:
        cols = left + tl.arange(0, tile.shape[1])[None, :]
        tl.store(x + rows[:, None] * width + cols, tile, mask=in_rows[:, None] & (cols < width))


@triton.jit
def _activate(
    total: tl.tensor, out: tl.tensor, before: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, block: tl.tensor,
    width: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, FUNCTION: tl.constexpr,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    HALF: tl.constexpr = BLOCK // 2
    if LAYOUT == "single":
        _store(before, rows, in_rows, block * BLOCK, width, _kept(total, limit, False))
        _store(out, rows, in_rows, block * BLOCK, width, _of_gate(total, alpha, limit, FUNCTION)[0])
    else:
        if LAYOUT == "interleaved":
            gate, up = tl.split(tl.reshape(total, [ROWS, HALF, 2]))
        else:
            gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, HALF]), [0, 2, 1]))
        # Whatever the layout, each row of `before` is stored as two half-rows: the gate, and then `up`.
        _store(before, 2 * rows, in_rows, block * HALF, width, _kept(gate, limit, False))
        _store(before, 2 * rows + 1, in_rows, block * HALF, width, _kept(up, limit, True))
        result = _of_gate(gate, alpha, limit, FUNCTION)[0] * _of_up(up, limit, up_offset)
        _store(out, rows, in_rows, block * HALF, width, result)


@triton.jit(do_not_specialize=["experts"])
def _grouped_product(
    starts: tl.tensor, experts: tl.tensor, x: tl.tensor, order: tl.tensor, x_stride: tl.tensor,
    weight: tl.tensor, expert_stride: tl.tensor, col_stride: tl.tensor, term_stride: tl.tensor, width: tl.tensor,
    depth: tl.tensor, bias: tl.tensor, reduced: tl.tensor, expansion: tl.tensor, rank: tl.tensor,
    out: tl.tensor, places: tl.tensor, before: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor,
    x_scales: tl.tensor, weight_scales: tl.tensor, scales_stride: tl.tensor, WIDE_SUMS: tl.constexpr,
    FUNCTION: tl.constexpr, LAYOUT: tl.constexpr, EXPERTS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute a `Product`, and apply the activation if there is a `FUNCTION`. `width` is the width of `out`."""
    PARTS: tl.constexpr = 1 if LAYOUT == "single" else 2
    # Each expert's rows are cut into tiles, which are numbered consecutively across the experts.
    lanes = tl.arange(0, EXPERTS)
    begins, ends = tl.load(starts + tl.minimum(lanes, experts)), tl.load(starts + tl.minimum(lanes + 1, experts))
    counts = tl.cdiv(ends - begins, ROWS)
    lasts = tl.cumsum(counts, 0)
    origins, blocks = begins - (lasts - counts) * ROWS, tl.cdiv(PARTS * width, BLOCK)
    for task in range(tl.program_id(0), tl.sum(counts, 0) * blocks, tl.num_programs(0)):
        tile, block = task // blocks, task % blocks
        expert = tl.sum((lasts <= tile).to(tl.int32), 0)
        end = tl.sum(tl.where(lanes == expert, ends, 0), 0)
        rows = tl.sum(tl.where(lanes == expert, origins, 0), 0) + tile * ROWS + tl.arange(0, ROWS)
        # Rows past the expert's end repeat its last row, so that their loads need no mask.
        in_rows, rows, expert = rows < end, tl.minimum(rows, end - 1).to(tl.int64), expert.to(tl.int64)

        cols = block * BLOCK + tl.arange(0, BLOCK)
        in_cols = cols < PARTS * width
        if LAYOUT == "halves":
            units = block * (BLOCK // 2) + tl.arange(0, BLOCK) % (BLOCK // 2)
            cols, in_cols = units + tl.arange(0, BLOCK) // (BLOCK // 2) * width, units < width
        total = _add_product(
            tl.zeros([ROWS, BLOCK], tl.float32), x + _reordered(order, rows) * x_stride,
            weight + expert * expert_stride + cols.to(tl.int64) * col_stride, in_cols, term_stride, depth, DEPTH,
            WIDE_SUMS,
        )
        if x_scales is not None:
            total *= tl.load(x_scales + _reordered(order, rows))[:, None]
            total *= tl.load(weight_scales + expert * scales_stride + cols, mask=in_cols, other=0)[None, :]
        if reduced is not None:
            own = expansion + (expert * PARTS * width + cols) * rank
            total = _add_product(total, reduced + rows * rank, own, in_cols, 1, rank, 16)
        if bias is not None:
            total += tl.load(bias + expert * PARTS * width + cols, mask=in_cols, other=0).to(tl.float32)[None, :]

        if FUNCTION is not None:
            _activate(
                total, out, before, rows, in_rows, block, width, alpha, limit, up_offset, FUNCTION, LAYOUT, ROWS, BLOCK
            )
        else:
            _store(out, _reordered(places, rows), in_rows, block * BLOCK, width, total)


@triton.jit(do_not_specialize=["experts", "rows"])
def _differentiate(
    starts: tl.tensor, experts: tl.tensor, grad: tl.tensor, before: tl.tensor, scales: tl.tensor, slots: tl.tensor,
    d_before: tl.tensor, scaled: tl.tensor, d_scales: tl.tensor, rows: tl.tensor, width: tl.tensor, alpha: tl.tensor,
    limit: tl.tensor, up_offset: tl.tensor, FUNCTION: tl.constexpr, LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Differentiate the activation. This is a separate kernel, because a matmul's epilogue has too few registers."""
    PARTS: tl.constexpr = 1 if LAYOUT == "single" else 2
    first, end = tl.load(starts), tl.load(starts + experts)
    for number in range(tiles.program(), rows, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        slot, start = tl.load(slots + row), row * width
        scale, sums = tl.load(scales + slot).to(tl.float32), tl.zeros([BLOCK], tl.float32)
        for left in range(0, tl.where((row >= first) & (row < end), width, 0), BLOCK):
            cols = left + tl.arange(0, BLOCK)
            inside = cols < width
            g = tl.load(grad + start + cols, mask=inside).to(tl.float32)
            gate = tl.load(before + PARTS * start + cols, mask=inside).to(tl.float32)
            result, slope = _of_gate(gate, alpha, limit, FUNCTION)
            d_gate = g * scale * slope
            if PARTS == 2:
                up = tl.load(before + 2 * start + width + cols, mask=inside).to(tl.float32)
                factor, d_up = _of_up(up, limit, up_offset), g * scale * result
                result, d_gate = result * factor, d_gate * factor
                if limit is not None:
                    d_up = tl.where(tl.abs(up) > limit, 0.0, d_up)
            if d_before is not None:
                if LAYOUT == "interleaved":
                    pairs = 2 * left + tl.arange(0, 2 * BLOCK)
                    tl.store(d_before + 2 * start + pairs, tl.interleave(d_gate, d_up), mask=pairs < 2 * width)
                else:
                    tl.store(d_before + PARTS * start + cols, d_gate, mask=inside)
                    if PARTS == 2:
                        tl.store(d_before + 2 * start + width + cols, d_up, mask=inside)
            if scaled is not None:
                tl.store(scaled + start + cols, result * scale, mask=inside)
            sums += tl.where(inside, g * result, 0.0)
        if d_scales is not None:
            tl.store(d_scales + slot, tl.sum(sums, 0))


@triton.jit
def _next_rows(order: tl.tensor, top: tl.tensor, end: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    rows = top + tl.arange(0, DEPTH)
    if order is not None:
        rows = tl.load(order + rows, mask=rows < end, other=0)
    return rows.to(tl.int64)


@triton.jit(do_not_specialize=["experts"])
def _grouped_outer_products(
    starts: tl.tensor, experts: tl.tensor, left: tl.tensor, left_order: tl.tensor, left_stride: tl.tensor,
    right: tl.tensor, right_order: tl.tensor, right_stride: tl.tensor, out: tl.tensor, height: tl.tensor,
    width: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Compute each expert's `left.T @ right`. One program sums all of an expert's rows, so the order is fixed."""
    blocks = tl.cdiv(width, BLOCK)
    per_expert = tl.cdiv(height, ROWS) * blocks
    for task in range(tl.program_id(0), experts * per_expert, tl.num_programs(0)):
        expert, tile = task // per_expert, task % per_expert
        down, across = tile // blocks * ROWS + tl.arange(0, ROWS), tile % blocks * BLOCK + tl.arange(0, BLOCK)
        begin, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        # Loading the row indices one step ahead leaves all the pipeline's stages for the data.
        left_rows, right_rows = _next_rows(left_order, begin, end, DEPTH), _next_rows(right_order, begin, end, DEPTH)
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for top in range(begin, end, DEPTH):
            inside = (tl.arange(0, DEPTH) < end - top)[:, None]
            a = tl.load(left + left_rows[:, None] * left_stride + down, mask=inside & (down < height), other=0)
            b = tl.load(right + right_rows[:, None] * right_stride + across, mask=inside & (across < width), other=0)
            left_rows = _next_rows(left_order, top + DEPTH, end, DEPTH)
            right_rows = _next_rows(right_order, top + DEPTH, end, DEPTH)
            total = dot(tl.trans(a), b, total)
        _store(out, tl.cast(expert, tl.int64) * height + down, down < height, tile % blocks * BLOCK, width, total)


@triton.jit(do_not_specialize=["experts", "tokens"])
def _combine(
    by_slot: tl.tensor, ids: tl.tensor, scales: tl.tensor, experts: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    width: tl.tensor, CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    for token in range(tiles.program(), tokens, tl.num_programs(0)):
        for left in range(0, width, BLOCK):
            cols, total = left + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
            for choice in tl.static_range(CHOSEN):
                slot = tl.cast(token, tl.int64) * CHOSEN + choice
                expert = tl.load(ids + slot)
                exists = (expert >= 0) & (expert < experts)
                term = tl.load(by_slot + slot * width + cols, mask=tiles.only_if(exists, cols < width)).to(tl.float32)
                if scales is not None:
                    term *= tl.load(scales + slot).to(tl.float32)
                total += tl.where(exists, term, 0.0)
            tl.store(out + tl.cast(token, tl.int64) * width + cols, total, mask=cols < width)
