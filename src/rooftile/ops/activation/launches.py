"""Launches the one kernel that computes every activation, forward and backward."""

from torch import Tensor

from rooftile.ops.activation.reference import Name
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Tile


def activate(launcher: Launcher[Tile], out: Tensor, x: Tensor, grad: Tensor | None, name: Name) -> None:
    operands: list[Tensor | int | None]
    if x.is_contiguous() and (grad is None or grad.is_contiguous()):
        # Treating the tensor as one long row fills the tiles, whatever its width.
        rows, width = 1, x.numel()
        operands, vec = [x, width, grad, 0 if grad is None else width], layout.vector(width)
    else:
        rows, width = x.shape[:-1].numel(), x.shape[-1]
        operands, vec = layout.strided(x, grad)
    plan = tiling.tiled(launcher.profile, launcher.tiles, rows, width)
    args = *operands, rows, width, tiling.ceil_div(width, plan.block), out
    launcher.launch(launcher.kernels._activate, plan, *args, NAME=name, VEC=vec)
