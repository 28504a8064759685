"""The Triton kernel that writes the logits' gradient in FP8."""

import triton
import triton.language as tl

from rooftile.ops.cross_entropy.triton import _capped, _probability, _scaled, _times_slope
from rooftile.ops.fp8.triton import _store_cast
from rooftile.tiles import triton as tiles


@triton.jit(
    do_not_specialize=["stride", "rows", "width", "first_class", "out_rows", "out_width"],
    do_not_specialize_on_alignment=["labels", "stats"],
)
def _cast_gradient(
    logits: tl.tensor, stride: tl.tensor, rows: tl.tensor, width: tl.tensor, first_class: tl.tensor, labels: tl.tensor,
    stats: tl.tensor, factors: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, scale: tl.tensor, out: tl.tensor,
    transposed: tl.tensor, out_rows: tl.tensor, out_width: tl.tensor, LIMIT: tl.constexpr, ROUND_TO_ODD: tl.constexpr,
    VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Cast factors * (softmax - one hot) for the `width` classes from `first_class` on, at which `logits` points."""
    blocks = tl.cdiv(out_width, BLOCK)
    for tile in range(tiles.program(), tiles.tile_count(out_rows, blocks, ROWS), tl.num_programs(0)):
        step, block = tl.cast(tile, tl.int32) // blocks, tl.cast(tile, tl.int32) % blocks
        row, cols, mask = tiles.place(step, block, rows, width, ROWS, BLOCK, VEC)
        z = _capped(_scaled(tiles.load_tile(logits, stride, row, cols, mask, VEC, None), logit_scale), softcap)
        inside = row < rows
        label, factor = tl.load(labels + row, mask=inside), tl.load(factors + row, mask=inside)
        peak, log_total = tl.load(stats + 2 * row, mask=inside), tl.load(stats + 2 * row + 1, mask=inside)
        p = _probability(z, peak, log_total)
        grad = _times_slope(factor * tl.where(cols == label.to(tl.int32) - first_class, p - 1, p), z, softcap)
        # An ignored row has no statistics, so its exponentials may overflow.
        grad = tl.where(mask & (factor != 0), grad, 0.0)
        _store_cast(grad, step, block, scale, out, transposed, out_rows, out_width, False, LIMIT, ROUND_TO_ODD, 16, 16)
