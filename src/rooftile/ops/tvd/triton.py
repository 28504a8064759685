"""The Triton back end. Forward leaves a partial sum for each tile, and backward reads only the signs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.ops.tvd import op
from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted
from rooftile.tiles import triton as tiles

_PACK = tl.constexpr(op.PACK)


def tvd_forward(
    p: Tensor, q: Tensor, kept: Tensor | None, lines: list[int], each: bool, save: bool, loss: Tensor, signs: Tensor
) -> None:
    plan, blocks = _plan(p.device, *lines)
    operands, vec = layout.strided(p.reshape(lines), q.reshape(lines))
    partials = None if each else loss.new_empty(tiling.ceil_div(lines[0], plan.rows) * blocks)
    outputs = loss if each else None, partials, wanted(signs)
    launch(_forward, plan, p.device, *operands, kept, *lines, blocks, *outputs, VEC=vec)
    if partials is not None:
        torch.sum(partials, 0, out=loss)


def tvd_backward(
    signs: Tensor, grad: Tensor, lines: list[int], shape: list[int], p_dtype: torch.dtype, q_dtype: torch.dtype,
    needs: list[bool], d_p: Tensor, d_q: Tensor,
) -> None:  # fmt: skip
    plan, blocks = _plan(grad.device, *lines)
    # A reduced loss's upstream is a scalar, and so in effect is that of `tvd(..., reduction="none").sum()`.
    each = any(grad.stride())
    operands, vec = layout.strided(grad.reshape(lines)) if each else ([grad, 0], layout.vector(lines[1]))
    launch(_backward, plan, grad.device, *operands, signs, *lines, blocks, wanted(d_p), wanted(d_q), EACH=each, VEC=vec)


def _plan(device: torch.device, rows: int, width: int) -> tuple[tiling.Plan, int]:
    profile = profile_for(device)
    plan = tiling.tiled(profile, profile.stream, rows, width)
    return plan, tiling.ceil_div(width, plan.block)


@triton.jit
def _words(
    signs: tl.tensor, tile: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where a tile's signs lie, and their mask."""
    words = tl.cdiv(tl.cast(width, tl.int64), _PACK)
    row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, words, ROWS, BLOCK // _PACK, 1)
    return signs + row * words + cols, mask


@triton.jit(do_not_specialize=["rows", "blocks"])
def _forward(
    p: tl.tensor, p_stride: tl.tensor, q: tl.tensor, q_stride: tl.tensor, kept: tl.tensor, rows: tl.tensor,
    width: tl.tensor, blocks: tl.tensor, losses: tl.tensor, partials: tl.tensor, signs: tl.tensor, VEC: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        read = mask if kept is None else mask & (tl.load(kept + row, mask=row < rows) != 0)
        gap = tiles.load_tile(p, p_stride, row, cols, read, VEC) - tiles.load_tile(q, q_stride, row, cols, read, VEC)
        tiles.store_tile(losses, width, row, cols, mask, VEC, tl.abs(gap) * 0.5)
        if partials is not None:
            tl.store(partials + tile, tl.sum(tl.sum(tl.abs(gap), 1), 0) * 0.5)
        if signs is not None:
            bits = tl.reshape(tl.where(gap > 0, 1, tl.where(gap < 0, 2, 0)), [ROWS, BLOCK // _PACK, _PACK])
            at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
            tl.store(at, tl.sum(bits << 2 * tl.arange(0, _PACK)[None, None, :], 2).to(tl.int16), mask=inside)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _backward(
    grad: tl.tensor, grad_stride: tl.tensor, signs: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    d_p: tl.tensor, d_q: tl.tensor, EACH: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
        words = tl.load(at, mask=inside).to(tl.int32)[:, :, None]
        bits = tl.reshape(words >> 2 * tl.arange(0, _PACK)[None, None, :], [ROWS, BLOCK])
        half = 0.5 * (tiles.load_tile(grad, grad_stride, row, cols, mask, VEC) if EACH else tl.load(grad))
        d = tl.where((bits & 1) != 0, half, tl.where((bits & 2) != 0, -half, 0.0))
        tiles.store_tile(d_p, width, row, cols, mask, VEC, d)
        tiles.store_tile(d_q, width, row, cols, mask, VEC, -d)
