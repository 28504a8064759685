"""The cuTile kernel. Both activations are x * sigmoid(k(x))."""

import cuda.tile as ct
from cuda.tile import Array, Tile

from rooftile.runtime.cutile import Kernel
from rooftile.tiles import cutile as tiles

# GELU's tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = 1.5957691216057308
_CUBIC = 1.5957691216057308 * 0.044715


@Kernel
def _glu(
    gate: Array, gate_stride: int, up: Array, up_stride: int, grad: Array, grad_stride: int, rows: int, width: int,
    blocks: int, inner: float, outer: float, out: Array, d_gate: Array, d_up: Array, ACTIVATION: str, VEC: int,
    ROWS: int, BLOCK: int,
) -> None:
    def work(tile: Tile) -> None:
        at = tiles.place(*tiles.divide(tile, blocks), rows, width, ROWS, BLOCK, VEC)
        x, u = at.load(gate, gate_stride) * inner, at.load(up, up_stride)
        if ACTIVATION == "gelu":
            k, k_slope = x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x
        else:
            k, k_slope = x, 1.0
        sigmoid = tiles.inverse(1 + tiles.exp(-k))
        if grad is not None:
            g = at.load(grad, grad_stride) * outer
            at.store(d_gate, width, g * u * (sigmoid + x * sigmoid * (1 - sigmoid) * k_slope) * inner)
            at.store(d_up, width, g * (x * sigmoid))
        at.store(out, width, x * sigmoid * u * outer)

    tiles.for_each(ct.cdiv(rows, ROWS) * blocks, work)
