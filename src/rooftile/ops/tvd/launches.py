"""Forward leaves a partial sum for each tile, and backward reads only the signs."""

import torch
from torch import Tensor

from rooftile.ops.tvd import op
from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch


def tvd_forward(
    kernels: Kernels,
    p: Tensor,
    q: Tensor,
    kept: Tensor | None,
    lines: list[int],
    each: bool,
    save: bool,
    loss: Tensor,
    signs: Tensor,
) -> None:
    p, q, pieces = p.reshape(lines), q.reshape(lines), _pieces(kernels, p.device, *lines)
    sizes = [tiling.ceil_div(lines[0], plan.rows) * blocks for _, _, plan, blocks in pieces]
    partials = None if each else loss.new_empty(sum(sizes))
    for number, (cols, words, plan, blocks) in enumerate(pieces):
        operands, vec = layout.strided(p[:, cols], q[:, cols])
        outputs = _cut(loss if each else None, lines[0], cols), _cut(partials, 1, slice(number and sizes[0], None))
        launch(
            kernels._forward, plan, p.device, *operands, kept, *p[:, cols].shape, blocks, *outputs,
            _cut(signs, lines[0], words), VEC=vec,
        )  # fmt: skip
    if partials is not None:
        torch.sum(partials, 0, out=loss)


def tvd_backward(
    kernels: Kernels, signs: Tensor, grad: Tensor, lines: list[int], shape: list[int], p_dtype: torch.dtype,
    q_dtype: torch.dtype, needs: list[bool], d_p: Tensor, d_q: Tensor,
) -> None:  # fmt: skip
    # A reduced loss's upstream is a scalar, and so in effect is that of `tvd(..., reduction="none").sum()`.
    each, rows = any(grad.stride()), lines[0]
    for cols, words, plan, blocks in _pieces(kernels, grad.device, *lines):
        width = len(range(lines[1])[cols])
        operands, vec = layout.strided(grad.reshape(lines)[:, cols]) if each else ([grad, 0], layout.vector(width))
        launch(
            kernels._backward, plan, grad.device, *operands, _cut(signs, rows, words), rows, width, blocks,
            _cut(d_p, rows, cols), _cut(d_q, rows, cols), EACH=each, VEC=vec,
        )  # fmt: skip


def _pieces(
    kernels: Kernels, device: torch.device, rows: int, width: int
) -> list[tuple[slice, slice, tiling.Plan, int]]:
    """For each launch: its columns, the words that hold their signs, its plan, and its blocks in a row."""
    profile, pieces = profile_for(device, kernels), []
    for cols in layout.flat_parts(width) if rows == 1 else [slice(width)]:
        start, stop, _ = cols.indices(width)
        plan = tiling.tiled(profile, profile.packing, rows, stop - start)
        pieces.append((cols, slice(start // op.PACK, None), plan, tiling.ceil_div(stop - start, plan.block)))
    return pieces


def _cut(output: Tensor | None, rows: int, cols: slice) -> Tensor | None:
    return output.view(rows, -1)[:, cols] if output is not None and output.numel() else None
