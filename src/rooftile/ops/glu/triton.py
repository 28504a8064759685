"""The Triton back end. Both activations are x * sigmoid(k(x)), so one kernel serves them, in both directions."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted
from rooftile.tiles import triton as tiles

# GELU's tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


def glu_forward(gate: Tensor, up: Tensor, activation: str, inner: float, outer: float, out: Tensor) -> None:
    _run(gate, up, None, activation, inner, outer, out, None, None)


def glu_backward(
    gate: Tensor, up: Tensor, grad: Tensor, activation: str, inner: float, outer: float, needs: list[bool],
    d_gate: Tensor, d_up: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _run(gate, up, grad, activation, inner, outer, wanted(out), wanted(d_gate), wanted(d_up))


def _run(
    gate: Tensor, up: Tensor, grad: Tensor | None, activation: str, inner: float, outer: float, *outputs: Tensor | None
) -> None:
    tensors = gate, up, grad, *outputs
    if not (gate.is_contiguous() and up.is_contiguous()):
        return _launch(activation, inner, outer, *tensors)
    # As one row, any width gets wide loads and full tiles.
    flat = [None if x is None else x.reshape(-1) for x in tensors]
    for part in layout.flat_parts(gate.numel()):
        _launch(activation, inner, outer, *(None if x is None else x[part] for x in flat))


def _launch(activation: str, inner: float, outer: float, *tensors: Any) -> None:
    gate, up, grad, *outputs = tensors
    profile, rows, width = profile_for(gate.device), gate.shape[:-1].numel(), gate.shape[-1]
    operands, vec = layout.strided(gate, up, grad)
    plan = tiling.tiled(profile, profile.elementwise, rows, width)
    launch(
        _glu, plan, gate.device, *operands, rows, width, tiling.ceil_div(width, plan.block), inner, outer, *outputs,
        ACTIVATION=activation, VEC=vec,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "blocks"])
def _glu(
    gate: tl.tensor, gate_stride: tl.tensor, up: tl.tensor, up_stride: tl.tensor, grad: tl.tensor,
    grad_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, inner: tl.tensor, outer: tl.tensor,
    out: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, ACTIVATION: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        x = tiles.load_tile(gate, gate_stride, row, cols, mask, VEC) * inner
        u = tiles.load_tile(up, up_stride, row, cols, mask, VEC)
        if ACTIVATION == "gelu":
            k, k_slope = x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x
        else:
            k, k_slope = x, 1.0
        sigmoid = 1 / (1 + tiles.exp(-k))
        if grad is not None:
            g = tiles.load_tile(grad, grad_stride, row, cols, mask, VEC) * outer
            slope = sigmoid + x * sigmoid * (1 - sigmoid) * k_slope
            tiles.store_tile(d_gate, width, row, cols, mask, VEC, g * u * slope * inner)
            tiles.store_tile(d_up, width, row, cols, mask, VEC, g * (x * sigmoid))
        tiles.store_tile(out, width, row, cols, mask, VEC, x * sigmoid * u * outer)
