"""The Triton back end. Forward leaves a partial sum for each tile, and backward reads only the signs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.ops.tvd import op
from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch
from rooftile.tiles import triton as tiles

_PACK = tl.constexpr(op.PACK)


def tvd_forward(
    p: Tensor, q: Tensor, kept: Tensor | None, lines: list[int], each: bool, save: bool, loss: Tensor, signs: Tensor
) -> None:
    p, q, pieces = p.reshape(lines), q.reshape(lines), _pieces(p.device, *lines)
    sizes = [tiling.ceil_div(lines[0], plan.rows) * blocks for _, _, plan, blocks in pieces]
    partials = None if each else loss.new_empty(sum(sizes))
    for number, (cols, words, plan, blocks) in enumerate(pieces):
        operands, vec = layout.strided(p[:, cols], q[:, cols])
        outputs = _cut(loss if each else None, lines[0], cols), _cut(partials, 1, slice(number and sizes[0], None))
        launch(
            _forward, plan, p.device, *operands, kept, *p[:, cols].shape, blocks, *outputs,
            _cut(signs, lines[0], words), VEC=vec,
        )  # fmt: skip
    if partials is not None:
        torch.sum(partials, 0, out=loss)


def tvd_backward(
    signs: Tensor, grad: Tensor, lines: list[int], shape: list[int], p_dtype: torch.dtype, q_dtype: torch.dtype,
    needs: list[bool], d_p: Tensor, d_q: Tensor,
) -> None:  # fmt: skip
    # A reduced loss's upstream is a scalar, and so in effect is that of `tvd(..., reduction="none").sum()`.
    each, rows = any(grad.stride()), lines[0]
    for cols, words, plan, blocks in _pieces(grad.device, *lines):
        width = len(range(lines[1])[cols])
        operands, vec = layout.strided(grad.reshape(lines)[:, cols]) if each else ([grad, 0], layout.vector(width))
        launch(
            _backward, plan, grad.device, *operands, _cut(signs, rows, words), rows, width, blocks,
            _cut(d_p, rows, cols), _cut(d_q, rows, cols), EACH=each, VEC=vec,
        )  # fmt: skip


def _pieces(device: torch.device, rows: int, width: int) -> list[tuple[slice, slice, tiling.Plan, int]]:
    """For each launch: its columns, the words that hold their signs, its plan, and its blocks in a row."""
    profile, pieces = profile_for(device), []
    for cols in layout.flat_parts(width) if rows == 1 else [slice(width)]:
        start, stop, _ = cols.indices(width)
        plan = tiling.tiled(profile, profile.packing, rows, stop - start)
        pieces.append((cols, slice(start // op.PACK, None), plan, tiling.ceil_div(stop - start, plan.block)))
    return pieces


def _cut(output: Tensor | None, rows: int, cols: slice) -> Tensor | None:
    return output.view(rows, -1)[:, cols] if output is not None and output.numel() else None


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
        gap = tiles.load_tile(p, p_stride, row, cols, read, VEC, None)
        gap = tl.where(read, gap - tiles.load_tile(q, q_stride, row, cols, read, VEC, None), 0.0)
        tiles.store_tile(losses, width, row, cols, mask, VEC, tl.abs(gap) * 0.5)
        if partials is not None:
            tl.store(partials + tile, tl.sum(tl.sum(tl.abs(gap), 1), 0) * 0.5)
        if signs is not None:
            # Scaled until any gap but 0 is above 2, a float's top two bits are its code. Comparisons are slower.
            codes = (gap * 2.0**127 * 2.0**127).to(tl.int32, bitcast=True) >> 30 & 3
            codes = tl.reshape(codes, [ROWS, BLOCK // _PACK, _PACK]) << 2 * tl.arange(0, _PACK)[None, None, :]
            at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
            tl.store(at, tl.sum(codes, 2).to(tl.int16), mask=inside)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _backward(
    grad: tl.tensor, grad_stride: tl.tensor, signs: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    d_p: tl.tensor, d_q: tl.tensor, EACH: tl.constexpr, VEC: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for tile in range(tiles.program(), tiles.tile_count(rows, blocks, ROWS), tl.num_programs(0)):
        row, cols, mask = tiles.place(tile // blocks, tile % blocks, rows, width, ROWS, BLOCK, VEC)
        at, inside = _words(signs, tile, rows, width, blocks, ROWS, BLOCK)
        words = tl.load(at, mask=inside).to(tl.int32)[:, :, None]
        # As a float's top two bits, a code is 0, 2 or -2.
        bits = tl.reshape(words << (30 - 2 * tl.arange(0, _PACK))[None, None, :], [ROWS, BLOCK]) & -(2**30)
        twice_sign = bits.to(tl.float32, bitcast=True)
        quarter = 0.25 * (tiles.load_tile(grad, grad_stride, row, cols, mask, VEC) if EACH else tl.load(grad))
        d = tl.where(twice_sign != 0, twice_sign * quarter, 0.0)
        tiles.store_tile(d_p, width, row, cols, mask, VEC, d)
        tiles.store_tile(d_q, width, row, cols, mask, VEC, -d)
