"""Scaling a gradient in place, by a scalar on the device."""

from torch import Tensor

from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Plan, Tile, ceil_div, temporary_size


def scale(launcher: Launcher[Tile], x: Tensor, factor: Tensor) -> None:
    """Multiply x by `factor`. The grid is small, so that a factor of 1, which the kernel skips, costs little."""
    programs = min(
        ceil_div(x.numel(), launcher.tiles.block), 16 * launcher.profile.cores, launcher.profile.max_programs
    )
    launcher.launch(launcher.kernels._scale, Plan(programs, *launcher.tiles), x, factor, x.numel())


def scale_in_pytorch(x: Tensor, factor: Tensor) -> None:
    # With a dimension of its own, the factor is not rounded to x's dtype first.
    for block in x.view(-1).split(temporary_size(x.device)):
        block.mul_(factor.view(1))
