"""A 4-bit weight as a matrix, in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.lora import plans
from rooftile.runtime.backends import Backend
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Plan, ceil_div


class Codebook(NamedTuple):
    """A code stands for its entry in the table, times the scale of its group of adjacent codes. Tensors are dense."""

    #: A power of 2.
    group: int = 1
    table: Tensor | None = None
    scales: Tensor | None = None


class Format(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    elements: Codebook
    #: Where the elements' scales are one-byte codes themselves: their codebook, and what is added to each.
    scales: Codebook = Codebook()
    offset: Tensor | None = None


def _launch(launcher: Launcher[plans.Tiles], out: Tensor, packed: Tensor, form: Format) -> None:
    size, tile = form.elements.group, launcher.tiles.dequantize
    groups, together = out.numel() // size, max(1, tile.block // size)
    plan = Plan(min(ceil_div(groups, together), launcher.profile.max_programs), size, tile.warps, rows=together)
    args = packed, *form.elements[1:], *form.scales[1:], form.offset, out, groups
    launcher.launch(launcher.kernels._dequantize, plan, *args, OUTER=form.scales.group)


@dispatch.LORA.operator(_launch, taped=True)
def dequantize_four_bits(backend: Backend, packed: Tensor, form: Format) -> Tensor:
    """Each byte of `packed` holds two elements, the first in its high bits. They fill whole groups."""
    return packed.new_empty((form.rows, form.cols), dtype=form.dtype)
