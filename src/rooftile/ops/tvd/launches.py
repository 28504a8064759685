"""Launches `tvd`'s kernels. Forward writes a partial sum for each tile, and backward reads only the saved signs."""

import torch
from torch import Tensor

from rooftile.ops.tvd.plans import PACK
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import Tile


def forward(
    launcher: Launcher[Tile],
    out: tuple[Tensor, Tensor | None],
    p: Tensor,
    q: Tensor,
    kept: Tensor | None,
    lines: list[int],
) -> None:
    """Fill the loss, elementwise or summed, and the signs. The inputs are read as matrices of shape `lines`."""
    (loss, signs), rows, pieces = out, lines[0], _pieces(launcher, *lines)
    p, q = p.reshape(lines), q.reshape(lines)
    sizes = [tiling.ceil_div(rows, plan.rows) * blocks for _, _, plan, blocks in pieces]
    losses, partials = (loss, None) if loss.dim() else (None, loss.new_empty(sum(sizes)))
    for number, (cols, words, plan, blocks) in enumerate(pieces):
        operands, vec = layout.strided(p[:, cols], q[:, cols])
        own_partials = _cut(partials, 1, slice(number and sizes[0], None))
        outputs = _cut(losses, rows, cols), own_partials, _cut(signs, rows, words)
        launcher.launch(launcher.kernels._forward, plan, *operands, kept, *p[:, cols].shape, blocks, *outputs, VEC=vec)
    if partials is not None:
        torch.sum(partials, 0, out=loss)


def backward(launcher: Launcher[Tile], out: Gradients, signs: Tensor, grad: Tensor, lines: list[int]) -> None:
    # A reduced loss has a scalar gradient, and so in effect has `tvd(..., reduction="none").sum()`, with all strides 0.
    each, rows = any(grad.stride()), lines[0]
    for cols, words, plan, blocks in _pieces(launcher, *lines):
        width = len(range(lines[1])[cols])
        operands, vec = layout.strided(grad.reshape(lines)[:, cols]) if each else ([grad, 0], layout.vector(width))
        args = *operands, _cut(signs, rows, words), rows, width, blocks, *(_cut(d, rows, cols) for d in out)
        launcher.launch(launcher.kernels._backward, plan, *args, EACH=each, VEC=vec)


def _pieces(launcher: Launcher[Tile], rows: int, width: int) -> list[tuple[slice, slice, tiling.Plan, int]]:
    """Return each launch's columns, the words that hold their signs, its plan, and its count of blocks per row."""
    pieces = []
    for cols in layout.flat_parts(width) if rows == 1 else [slice(width)]:
        start, stop, _ = cols.indices(width)
        plan = tiling.tiled(launcher.profile, launcher.tiles, rows, stop - start)
        pieces.append((cols, slice(start // PACK, None), plan, tiling.ceil_div(stop - start, plan.block)))
    return pieces


def _cut(output: Tensor | None, rows: int, cols: slice) -> Tensor | None:
    return output.view(rows, -1)[:, cols] if output is not None and output.numel() else None
