"""The Triton kernels. The LoRA kernels take up to three adapters on one input, and round A and B as they load them.

All tensors are contiguous. A is (rank, inputs) and B is (outputs, rank). The low-rank activations between them are
called `reduced`. That tensor is (adapters, tokens, `WIDEST` rank), in the dtype of the adapters' matmuls.
"""

import triton
import triton.language as tl

from rooftile.tiles.triton_heads import dot


@triton.jit
def _tile(
    x: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers to a tile of a matrix, and their mask. Only a scalar changes from tile to tile."""
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    corner = x + (tl.cast(top, tl.int64) * width + left)
    return corner + (rows * width + cols), (rows < height - top) & (cols < width - left)


@triton.jit
def _load(
    x: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _tile(x, top, left, height, width, ROWS, COLS)
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def _store(x: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _tile(x, top, left, height, width, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, mask=inside)


@triton.jit
def _dropped(
    tile: tl.tensor, kept: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if kept is not None:
        seen = _load(kept, top, left, height, width, tile.shape[0], tile.shape[1])
        tile = tl.where(seen != 0, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def _span(width: tl.tensor, part: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of columns that belongs to a part."""
    blocks = tl.cdiv(width, BLOCK)
    return blocks * part // parts * BLOCK, blocks * (part + 1) // parts * BLOCK


@triton.jit
def _summed(
    partials: tl.tensor, WHICH: tl.constexpr, terms: tl.tensor, top: tl.tensor, tokens: tl.tensor, WIDEST: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:
    plane, total = tokens.to(tl.int64) * WIDEST, tl.zeros([ROWS, PADDED], tl.float32)
    for term in range(terms):
        total += _load(partials + (WHICH * terms + term) * plane, top, 0, tokens, WIDEST, ROWS, PADDED)
    return total


@triton.jit
def _narrowed(
    wide: tl.tensor, matrix: tl.tensor, kept: tl.tensor, scale: tl.tensor, width: tl.tensor, RANK: tl.constexpr,
    WHICH: tl.constexpr, reduced: tl.tensor, partials: tl.tensor, terms: tl.tensor, top: tl.tensor, tokens: tl.tensor,
    part: tl.tensor, WIDEST: tl.constexpr, PADDED: tl.constexpr, BACKWARD: tl.constexpr, PHASE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    """Multiply a tile of tokens by adapter `WHICH`'s A, or in backward by its B. Store and return the result."""
    dtype: tl.constexpr = reduced.dtype.element_ty
    plane, total = tokens.to(tl.int64) * WIDEST, tl.zeros([ROWS, PADDED], tl.float32)
    if PHASE == "expand":
        total = _summed(partials, WHICH, terms, top, tokens, WIDEST, PADDED, ROWS)
    else:
        begin, end = _span(width, part, terms, BLOCK)
        for left in range(begin, end, BLOCK):
            tile = _dropped(_load(wide, top, left, tokens, width, ROWS, BLOCK), kept, top, left, tokens, width)
            if BACKWARD:
                total = dot(tile, _load(matrix, left, 0, width, RANK, BLOCK, PADDED).to(dtype), total)
            else:
                total = dot(tile, tl.trans(_load(matrix, 0, left, RANK, width, PADDED, BLOCK).to(dtype)), total)
    narrow = (total * scale).to(dtype)
    if PHASE == "reduce":
        _store(partials + (WHICH * terms + part) * plane, top, 0, tokens, WIDEST, total)
    elif part == 0:
        _store(reduced + WHICH * plane, top, 0, tokens, WIDEST, narrow)
    return narrow


@triton.jit
def _adapt(
    x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor, kept: tl.tensor, scale: tl.tensor, outputs: tl.tensor,
    RANK: tl.constexpr, WHICH: tl.constexpr, reduced: tl.tensor, partials: tl.tensor, terms: tl.tensor, top: tl.tensor,
    tokens: tl.tensor, inputs: tl.tensor, part: tl.tensor, parts: tl.tensor, WIDEST: tl.constexpr, PADDED: tl.constexpr,
    BACKWARD: tl.constexpr, PHASE: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    """In forward, add one adapter's output to `y`. In backward, only multiply the gradient `y` by B."""
    if BACKWARD:
        narrow = _narrowed(
            y, b, None, scale, outputs, RANK, WHICH, reduced, partials, terms, top, tokens, part,
            WIDEST, PADDED, BACKWARD, PHASE, ROWS, BLOCK,
        )
    else:
        narrow = _narrowed(
            x, a, kept, scale, inputs, RANK, WHICH, reduced, partials, terms, top, tokens, part,
            WIDEST, PADDED, BACKWARD, PHASE, ROWS, BLOCK,
        )
        if PHASE != "reduce":
            begin, end = _span(outputs, part, parts, BLOCK)
            for left in tl.range(begin, end, BLOCK, num_stages=STAGES):
                update = dot(narrow, tl.trans(_load(b, left, 0, outputs, RANK, BLOCK, PADDED).to(narrow.dtype)))
                _store(y, top, left, tokens, outputs, _load(y, top, left, tokens, outputs, ROWS, BLOCK) + update)
    return narrow


@triton.jit
def _through_a(
    narrow: tl.tensor, a: tl.tensor, kept: tl.tensor, RANK: tl.constexpr, top: tl.tensor, left: tl.tensor,
    tokens: tl.tensor, inputs: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:
    update = dot(narrow, _load(a, 0, left, RANK, inputs, narrow.shape[1], BLOCK).to(narrow.dtype))
    return _dropped(update, kept, top, left, tokens, inputs)


@triton.jit(do_not_specialize=["tokens", "terms", "parts"])
def _lora_update(
    x: tl.tensor, reduced: tl.tensor, tokens: tl.tensor, inputs: tl.tensor,
    y0: tl.tensor, a0: tl.tensor, b0: tl.tensor, kept0: tl.tensor, scale0: tl.tensor, outputs0: tl.tensor,
    RANK0: tl.constexpr,
    y1: tl.tensor, a1: tl.tensor, b1: tl.tensor, kept1: tl.tensor, scale1: tl.tensor, outputs1: tl.tensor,
    RANK1: tl.constexpr,
    y2: tl.tensor, a2: tl.tensor, b2: tl.tensor, kept2: tl.tensor, scale2: tl.tensor, outputs2: tl.tensor,
    RANK2: tl.constexpr,
    WIDEST: tl.constexpr, PADDED: tl.constexpr, BACKWARD: tl.constexpr, partials: tl.tensor, terms: tl.tensor,
    parts: tl.tensor, PHASE: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply up to three adapters, each in its own lane of programs unless they all add to `x`, as in backward.

    Unless `PHASE` is "whole", the columns are split into `parts`: the "reduce" phase writes `terms` partial sums, and
    the "expand" phase adds them up.
    """
    for task in range(tl.program_id(0), tl.cdiv(tokens, ROWS) * parts * LANES, tl.num_programs(0)):
        top, part, lane = task // LANES // parts * ROWS, task // LANES % parts, task % LANES
        first = tl.zeros([ROWS, PADDED], reduced.dtype.element_ty)
        second, third = first, first
        if LANES == 1 or lane == 0:
            first = _adapt(
                x, y0, a0, b0, kept0, scale0, outputs0, RANK0, 0, reduced, partials, terms, top, tokens, inputs, part,
                parts, WIDEST, PADDED, BACKWARD, PHASE, STAGES, ROWS, BLOCK,
            )
        if y1 is not None:
            if LANES == 1 or lane == 1:
                second = _adapt(
                    x, y1, a1, b1, kept1, scale1, outputs1, RANK1, 1, reduced, partials, terms, top, tokens, inputs,
                    part, parts, WIDEST, PADDED, BACKWARD, PHASE, STAGES, ROWS, BLOCK,
                )
        if y2 is not None:
            if LANES == 1 or lane == 2:
                third = _adapt(
                    x, y2, a2, b2, kept2, scale2, outputs2, RANK2, 2, reduced, partials, terms, top, tokens, inputs,
                    part, parts, WIDEST, PADDED, BACKWARD, PHASE, STAGES, ROWS, BLOCK,
                )
        if BACKWARD and (PHASE != "reduce" and x is not None):
            begin, end = _span(inputs, part, parts, BLOCK)
            for left in tl.range(begin, end, BLOCK, num_stages=STAGES):
                update = _through_a(first, a0, kept0, RANK0, top, left, tokens, inputs, BLOCK)
                if y1 is not None:
                    update += _through_a(second, a1, kept1, RANK1, top, left, tokens, inputs, BLOCK)
                if y2 is not None:
                    update += _through_a(third, a2, kept2, RANK2, top, left, tokens, inputs, BLOCK)
                _store(x, top, left, tokens, inputs, _load(x, top, left, tokens, inputs, ROWS, BLOCK) + update)


@triton.jit
def _lay_out(
    matrix: tl.tensor, scale: tl.tensor, width: tl.tensor, RANK: tl.constexpr, WHICH: tl.constexpr, first: tl.tensor,
    partials: tl.tensor, terms: tl.tensor, reduced: tl.tensor, narrow: tl.tensor, expansion: tl.tensor,
    tokens: tl.tensor, COUNT: tl.constexpr, WIDEST: tl.constexpr, PADDED: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write one adapter's part of the operands. In forward, its rows of `expansion` start at `first`."""
    if matrix is not None:
        for top in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
            total = _summed(partials, WHICH, terms, top, tokens, WIDEST, PADDED, ROWS) * scale
            _store(reduced + WHICH * tokens.to(tl.int64) * WIDEST, top, 0, tokens, WIDEST, total)
            _store(narrow, top, WHICH * PADDED, tokens, COUNT * PADDED, total)
        for start in range(tl.program_id(0) * ROWS, width, tl.num_programs(0) * ROWS):
            if BACKWARD:
                tile = _load(matrix, 0, start, RANK, width, PADDED, ROWS)
                _store(expansion, WHICH * PADDED, start, COUNT * PADDED, width, tile)
            else:
                tile = _load(matrix, start, 0, width, RANK, ROWS, PADDED)
                for other in tl.static_range(COUNT):
                    block = tile if other == WHICH else tl.zeros_like(tile)
                    _store(expansion, first + start, other * PADDED, first + width, COUNT * PADDED, block)


@triton.jit(do_not_specialize=["tokens", "terms"])
def _lora_operands(
    partials: tl.tensor, terms: tl.tensor, reduced: tl.tensor, narrow: tl.tensor, expansion: tl.tensor,
    tokens: tl.tensor,
    m0: tl.tensor, scale0: tl.tensor, width0: tl.tensor, RANK0: tl.constexpr,
    m1: tl.tensor, scale1: tl.tensor, width1: tl.tensor, RANK1: tl.constexpr,
    m2: tl.tensor, scale2: tl.tensor, width2: tl.tensor, RANK2: tl.constexpr,
    COUNT: tl.constexpr, WIDEST: tl.constexpr, PADDED: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """After the "reduce" phase, write `reduced`, and the two operands through which a matmul adds the adapters.

    `narrow` has `PADDED` columns for each adapter. `expansion` has the Bs along its diagonal, or in backward the As one
    below another.
    """
    _lay_out(
        m0, scale0, width0, RANK0, 0, 0, partials, terms, reduced, narrow, expansion, tokens,
        COUNT, WIDEST, PADDED, BACKWARD, ROWS,
    )
    _lay_out(
        m1, scale1, width1, RANK1, 1, width0, partials, terms, reduced, narrow, expansion, tokens,
        COUNT, WIDEST, PADDED, BACKWARD, ROWS,
    )
    _lay_out(
        m2, scale2, width2, RANK2, 2, width0 + width1, partials, terms, reduced, narrow, expansion, tokens,
        COUNT, WIDEST, PADDED, BACKWARD, ROWS,
    )


@triton.jit
def _sum_over_tokens(
    first: tl.tensor, out: tl.tensor, wide: tl.tensor, kept: tl.tensor, narrow: tl.tensor, tokens: tl.tensor,
    width: tl.tensor, RANK: tl.constexpr, WIDEST: tl.constexpr, PADDED: tl.constexpr, OF_A: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    """Fill `out` with `wide.T @ narrow`, transposed for A's gradient. Return `first` for the next gradient.

    The tiles of all the gradients are dealt to the programs in turn. `first` is this program's first tile of this
    gradient.
    """
    if out is not None:
        count = tl.cdiv(width, BLOCK)
        while first < count:
            left, total = first * BLOCK, tl.zeros([BLOCK, PADDED], tl.float32)
            for top in range(0, tokens, ROWS):
                tile = _dropped(_load(wide, top, left, tokens, width, ROWS, BLOCK), kept, top, left, tokens, width)
                total = dot(tl.trans(tile), _load(narrow, top, 0, tokens, WIDEST, ROWS, PADDED), total)
            if OF_A:
                _store(out, 0, left, RANK, width, tl.trans(total))
            else:
                _store(out, left, 0, width, RANK, total)
            first += tl.num_programs(0)
        first -= count
    return first


@triton.jit(do_not_specialize=["tokens"])
def _lora_gradients(
    x: tl.tensor, reduced: tl.tensor, d_reduced: tl.tensor, tokens: tl.tensor, inputs: tl.tensor,
    g0: tl.tensor, d_a0: tl.tensor, d_b0: tl.tensor, kept0: tl.tensor, outputs0: tl.tensor, RANK0: tl.constexpr,
    g1: tl.tensor, d_a1: tl.tensor, d_b1: tl.tensor, kept1: tl.tensor, outputs1: tl.tensor, RANK1: tl.constexpr,
    g2: tl.tensor, d_a2: tl.tensor, d_b2: tl.tensor, kept2: tl.tensor, outputs2: tl.tensor, RANK2: tl.constexpr,
    WIDEST: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    first, plane = tl.program_id(0), tokens.to(tl.int64) * WIDEST
    first = _sum_over_tokens(first, d_a0, x, kept0, d_reduced, tokens, inputs, RANK0, WIDEST, PADDED, True, ROWS, BLOCK)
    first = _sum_over_tokens(
        first, d_a1, x, kept1, d_reduced + plane, tokens, inputs, RANK1, WIDEST, PADDED, True, ROWS, BLOCK
    )
    first = _sum_over_tokens(
        first, d_a2, x, kept2, d_reduced + 2 * plane, tokens, inputs, RANK2, WIDEST, PADDED, True, ROWS, BLOCK
    )
    first = _sum_over_tokens(
        first, d_b0, g0, None, reduced, tokens, outputs0, RANK0, WIDEST, PADDED, False, ROWS, BLOCK
    )
    first = _sum_over_tokens(
        first, d_b1, g1, None, reduced + plane, tokens, outputs1, RANK1, WIDEST, PADDED, False, ROWS, BLOCK
    )
    _sum_over_tokens(
        first, d_b2, g2, None, reduced + 2 * plane, tokens, outputs2, RANK2, WIDEST, PADDED, False, ROWS, BLOCK
    )


@triton.jit(do_not_specialize=["groups"])
def _dequantize(
    packed: tl.tensor, table: tl.tensor, scales: tl.tensor, outer_table: tl.tensor, outer_scales: tl.tensor,
    offset: tl.tensor, out: tl.tensor, groups: tl.tensor, OUTER: tl.constexpr, LOW_FIRST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Dequantise 4-bit codes, one group per row of a tile. If there are outer scales, `OUTER` groups share each."""
    for step in range(tl.program_id(0), tl.cdiv(groups, ROWS), tl.num_programs(0)):
        # Rows past the end repeat the last group, so that every table lookup uses a valid code.
        group = tl.minimum(tl.cast(step, tl.int64) * ROWS + tl.arange(0, ROWS), groups - 1)[:, None]
        scale = tl.load(scales + group)
        if outer_table is not None:
            scale = tl.load(outer_table + scale.to(tl.int32))
        if outer_scales is not None:
            scale = scale * tl.load(outer_scales + group // OUTER) + tl.load(offset)
        pairs = tl.load(packed + group * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]).to(tl.int32)
        first, second = tl.load(table + (pairs >> 4)) * scale, tl.load(table + (pairs & 15)) * scale
        if LOW_FIRST:
            first, second = second, first
        tl.store(out + group * BLOCK + tl.arange(0, BLOCK)[None, :], tl.interleave(first, second))
