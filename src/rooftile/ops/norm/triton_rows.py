"""How the norms' Triton kernels go over their rows, and the sums that they share.

Every kernel works on tiles of rows. Where a row is wider than a tile, the kernel runs twice: a "reduce" phase leaves
each block's row sums, and an "apply" phase reads their totals. In backward a few programs loop over the rows, keep the
parameters' gradients in registers and leave one fp32 partial each, which are summed in a fixed order.
"""

import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.devices import Profile, RowTile, profile_for
from rooftile.runtime.launch import launch, wanted
from rooftile.tiles import triton as tiles


def _tile(profile: Profile, backward: bool, whole: bool, aligned: bool) -> RowTile:
    if not aligned:
        tile = profile.unaligned if whole else profile.unaligned._replace(widest=profile.unaligned.block)
        return tile if backward else tile._replace(per_core=0)
    if whole:
        return profile.norm_backward if backward else profile.norm
    return profile.columns if backward else RowTile(*profile.stream, widest=profile.columns.widest)


class Pass:
    """One kernel's pass over tensors of one shape. Without `whole`, it has no sums along rows."""

    def __init__(self, x: Tensor, *others: Tensor | None, backward: bool = False, whole: bool = True) -> None:
        self._x, self._profile = x, profile_for(x.device)
        self._operands, self._vec = layout.strided(x, *others)
        self._rows, self._width = x.shape[:-1].numel(), x.shape[-1]
        tile = _tile(self._profile, backward, whole, self._vec > 1)
        # Only wide loads can be fetched ahead.
        element_bytes = sum(t.itemsize for t in (x, *others) if t is not None and self._vec > 1)
        self._plan = tiling.whole_rows(self._profile, tile, self._rows, self._width, element_bytes)
        self._blocks = tiling.ceil_div(self._width, self._plan.block)
        # The programs that share a block of columns in backward.
        self._groups = tiling.ceil_div(self._plan.programs, max(1, self._blocks)) if backward else None
        self._partials: list[tuple[Tensor, Tensor]] = []

    def per_column(self, gradient: Tensor) -> Tensor | None:
        """Room for the partial sums of a gradient as wide as a row. `run` adds them up."""
        return self._partial(gradient, 1)

    def per_program(self, gradient: Tensor) -> Tensor | None:
        """The same for a few scalars, to which every block of columns adds."""
        return self._partial(gradient, self._blocks)

    def run(self, kernel: Any, row_sums: int, *args: Any, **constants: Any) -> None:
        device, plan, sums = self._x.device, self._plan, None
        args = *self._operands, self._rows, self._width, self._blocks, *args
        if self._groups is not None:
            args, constants["STAGES"] = (*args, self._groups), plan.stages
        if not row_sums:
            launch(kernel, plan, device, *args, VEC=self._vec, **constants)
        else:
            if self._blocks > 1:
                sums = self._x.new_empty((row_sums, self._rows, self._blocks), dtype=torch.float32)
                launch(kernel, plan, device, *args, sums, PHASE="reduce", VEC=self._vec, **constants)
                sums = sums.sum(2)
            phase = "whole" if sums is None else "apply"
            launch(kernel, plan, device, *args, sums, PHASE=phase, VEC=self._vec, **constants)
        if self._partials:
            plan = tiling.column_sums(self._profile, [partials.shape for partials, _ in self._partials])
            operands = [(partials, gradient, *partials.shape) for partials, gradient in self._partials]
            operands += [(None, None, 0, 0)] * (3 - len(operands))
            launch(_sum_partials, plan, device, *itertools.chain(*operands))

    def _partial(self, gradient: Tensor, per_group: int) -> Tensor | None:
        assert self._groups is not None
        if not gradient.numel() or self._groups * per_group == 1:
            return wanted(gradient)
        partials = gradient.new_empty((self._groups * per_group, gradient.numel()), dtype=torch.float32)
        self._partials.append((partials, gradient))
        return partials


@triton.jit
def row_sum(
    values: tl.tensor, sums: tl.tensor, which: tl.constexpr, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each whole row's sum of `values`, the kernel's sum number `which`. In the "reduce" phase, only this block's."""
    slot = which * rows.to(tl.int64) + row
    if PHASE == "apply":
        total = tl.where(row < rows, tl.load(sums + slot, mask=row < rows), 0.0)
    else:
        total = tl.sum(values, 1)[:, None]
        if PHASE == "reduce":
            tl.store(sums + slot * blocks + block, total, mask=row < rows)
    return total


@triton.jit
def two_row_sums(
    a: tl.tensor, b: tl.tensor, sums: tl.tensor, which: tl.constexpr, row: tl.tensor, rows: tl.tensor, block: tl.tensor,
    blocks: tl.tensor, PHASE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Numbers `which` and the next. Joined, they make the warps wait for each other once."""
    if PHASE == "whole":
        first, second = tl.split(tl.sum(tl.join(a, b), 1))
        first, second = first[:, None], second[:, None]
    else:
        first = row_sum(a, sums, which, row, rows, block, blocks, PHASE)
        second = row_sum(b, sums, which + 1, row, rows, block, blocks, PHASE)
    return first, second


@triton.jit
def load_vector(
    vector: tl.tensor, block: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, VEC: tl.constexpr,
    FILL: tl.constexpr = 0.0,
) -> tl.tensor:  # fmt: skip
    """A parameter, loaded `ROWS` times over. Before a loop, one short row would force its layout on the tiles."""
    row, cols, mask = tiles.place(0, block, ROWS, width, ROWS, BLOCK, VEC)
    return tiles.load_tile(vector, 0, row, cols, mask, VEC, FILL)


@triton.jit
def leave_columns(partials: tl.tensor, group: tl.tensor, block: tl.tensor, width: tl.tensor, tile: tl.tensor) -> None:
    if partials is not None:
        cols = block * tile.shape[1] + tl.arange(0, tile.shape[1])
        tl.store(partials + group * width + cols, tl.sum(tile, 0), mask=cols < width)


@triton.jit
def _sum_columns(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, width: tl.tensor, first: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's share of one gradient, from strip `first`. Returns its first strip of the next gradient."""
    if partials is not None:
        strips = tl.cdiv(tl.cast(width, tl.int64), BLOCK)
        for block in range(first, strips, tl.num_programs(0)):
            total = tl.zeros([ROWS, BLOCK], tl.float32)
            for step in range(0, tl.cdiv(count, ROWS)):
                row, cols, mask = tiles.place(step, block, count, width, ROWS, BLOCK, 1)
                total += tiles.load_tile(partials, width, row, cols, mask, 1)
            leave_columns(out, 0, block, width, total)
        first = (first + tl.num_programs(0) - strips % tl.num_programs(0)) % tl.num_programs(0)
    return first


@triton.jit(do_not_specialize=["a_count", "b_count", "c_count"])
def _sum_partials(
    a: tl.tensor, a_out: tl.tensor, a_count: tl.tensor, a_width: tl.tensor,
    b: tl.tensor, b_out: tl.tensor, b_count: tl.tensor, b_width: tl.tensor,
    c: tl.tensor, c_out: tl.tensor, c_count: tl.tensor, c_width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Up to three parameters' gradients, side by side."""
    first = _sum_columns(a, a_out, a_count, a_width, tiles.program(), ROWS, BLOCK)
    first = _sum_columns(b, b_out, b_count, b_width, first, ROWS, BLOCK)
    _sum_columns(c, c_out, c_count, c_width, first, ROWS, BLOCK)
