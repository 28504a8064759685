"""Launches the one kernel that computes both activations, forward and backward."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import Tile


class Activation(NamedTuple):
    """Describes the gated activation `outer * function(inner * gate) * up`."""

    function: Literal["silu", "gelu"]
    inner: float = 1.0
    outer: float = 1.0


def forward(launcher: Launcher[Tile], out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
    backward(launcher, (out, None, None), gate, up, None, activation)


def backward(
    launcher: Launcher[Tile], out: Gradients, gate: Tensor, up: Tensor, grad: Tensor | None, activation: Activation
) -> None:
    """Fill `out`, which holds forward's result and the gradients of `gate` and `up`. Any of them may be None."""
    tensors = gate, up, grad, *out
    if not (gate.is_contiguous() and up.is_contiguous()):
        return _launch(launcher, activation, *tensors)
    # Treating the tensors as one long row gives wide loads and full tiles, whatever their width.
    size = gate.numel()
    if size % 8 == 0 and (grad is None or grad.is_contiguous()):
        operands = gate, size, up, size, grad, 0 if grad is None else size
        return _launch_rows(launcher, activation, operands, 1, size, 8, out)
    flat = [None if x is None else x.reshape(-1) for x in tensors]
    for part in layout.flat_parts(size):
        _launch(launcher, activation, *(None if x is None else x[part] for x in flat))


def _launch(launcher: Launcher[Tile], activation: Activation, *tensors: Any) -> None:
    gate, up, grad, *out = tensors
    operands, vec = layout.strided(gate, up, grad)
    _launch_rows(launcher, activation, operands, gate.shape[:-1].numel(), gate.shape[-1], vec, out)


def _launch_rows(
    launcher: Launcher[Tile], activation: Activation, operands: Any, rows: int, width: int, vec: int, out: Any
) -> None:
    plan = tiling.tiled(launcher.profile, launcher.tiles, rows, width)
    args = *operands, rows, width, tiling.ceil_div(width, plan.block), activation.inner, activation.outer, *out
    launcher.launch(launcher.kernels._glu, plan, *args, ACTIVATION=activation.function, VEC=vec)
