"""The Triton kernel."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles

_SQRT_HALF = tl.constexpr(0.7071067811865476)
# The standard normal density at 0.
_PEAK = tl.constexpr(0.3989422804014327)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _activate(
    x: tl.tensor, x_stride: tl.tensor, grad: tl.tensor, grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    blocks: tl.tensor, out: tl.tensor, NAME: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Write the activation of `x`, which is x times a factor. If `grad` is given, write x's gradient instead."""
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        v = tiles.load_tile(x, x_stride, row, cols, mask, VEC)
        if NAME == "relu_squared":
            v = tl.where(v < 0, 0.0, v)
            factor, slope = v, 2 * v
        elif NAME == "gelu":
            factor = 0.5 + 0.5 * tl.erf(v * _SQRT_HALF)
            slope = factor + v * _PEAK * tiles.exp(-0.5 * v * v)
        elif NAME == "quick_gelu":
            factor, slope = tiles.sigmoid_gate(1.702 * v, False)
        else:
            factor, slope = tiles.sigmoid_gate(v, True)
        if grad is None:
            y = v * factor
        else:
            y = slope * tiles.load_tile(grad, grad_stride, row, cols, mask, VEC)
        tiles.store_tile(out, width, row, cols, mask, VEC, y)
