"""The Triton kernel."""

import triton
import triton.language as tl

from rooftile.tiles import triton as tiles


@triton.jit(do_not_specialize=["rows", "blocks"])
def _glu(
    gate: tl.tensor, gate_stride: tl.tensor, up: tl.tensor, up_stride: tl.tensor, grad: tl.tensor,
    grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, inner: tl.tensor, outer: tl.tensor,
    out: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, ACTIVATION: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        x = tiles.load_tile(gate, gate_stride, row, cols, mask, VEC) * inner
        u = tiles.load_tile(up, up_stride, row, cols, mask, VEC)
        sigmoid, slope = tiles.sigmoid_gate(x, ACTIVATION == "gelu")
        if grad is not None:
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC) * outer
            tiles.store_tile(d_gate, width, row, cols, mask, VEC, g * u * slope * inner)
            tiles.store_tile(d_up, width, row, cols, mask, VEC, g * (x * sigmoid))
        tiles.store_tile(out, width, row, cols, mask, VEC, x * sigmoid * u * outer)
