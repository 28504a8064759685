"""Dequantises a 4-bit weight in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.lora import plans
from rooftile.runtime.backends import Backend
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Plan, ceil_div

# PyTorch decodes this many elements at a time, since each needs over ten bytes of temporaries.
_PIECE = 2**22


class Codebook(NamedTuple):
    """Decodes a code as its entry in `table`, times the scale of its group. The tensors must be contiguous."""

    #: The count of adjacent codes that share a scale. It must be a power of 2.
    group: int = 1
    table: Tensor | None = None
    scales: Tensor | None = None


class Format(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    elements: Codebook
    #: If the elements' scales are themselves one-byte codes: their codebook, and an offset that is added to each
    #: decoded scale. A codebook with no scales of its own has no offset either.
    scales: Codebook = Codebook()
    offset: Tensor | None = None
    #: Whether a byte's first element is in its low bits.
    low_first: bool = False


def rows_of(packed: Tensor, form: Format, first: int, count: int) -> tuple[Tensor, Format]:
    """Return the codes and the format of a range of rows, which must consist of whole groups."""
    start, stop, size = first * form.cols, (first + count) * form.cols, form.elements.group
    elements = form.elements._replace(scales=_scales(form, start // size, stop // size))
    return packed[start // 2 : stop // 2], Format(count, form.cols, form.dtype, elements, low_first=form.low_first)


def _scales(form: Format, start: int, stop: int) -> Tensor:
    """Return the fp32 scales of the groups from `start` up to `stop`."""
    assert form.elements.scales is not None
    scales, outer = form.elements.scales[start:stop], form.scales
    if outer.table is not None:
        scales = outer.table[scales.int()]
    if outer.scales is not None and form.offset is not None:
        scales = scales * outer.scales[torch.arange(start, stop, device=scales.device) // outer.group] + form.offset
    return scales


def _in_pytorch(out: Tensor, packed: Tensor, form: Format) -> None:
    size, table, _ = form.elements
    assert table is not None
    groups, pairs, step = out.view(-1, size), packed.view(-1, size // 2), ceil_div(_PIECE, size)
    for start in range(0, len(groups), step):
        stop = min(start + step, len(groups))
        high, low = pairs[start:stop] >> 4, pairs[start:stop] & 15
        codes = torch.stack([low, high] if form.low_first else [high, low], 2).flatten(1)
        groups[start:stop] = table[codes.int()] * _scales(form, start, stop)[:, None]


def _launch(launcher: Launcher[plans.LoraTiles], out: Tensor, packed: Tensor, form: Format) -> None:
    size, tile = form.elements.group, launcher.tiles.dequantize
    groups, together = out.numel() // size, max(1, tile.block // size)
    plan = Plan(min(ceil_div(groups, together), launcher.profile.max_programs), size, tile.warps, rows=together)
    args = packed, *form.elements[1:], *form.scales[1:], form.offset, out, groups
    launcher.launch(launcher.kernels._dequantize, plan, *args, OUTER=form.scales.group, LOW_FIRST=form.low_first)


@dispatch.LORA.operator(_launch, _in_pytorch, taped=True)
def dequantize_four_bits(backend: Backend, packed: Tensor, form: Format) -> Tensor:
    """Dequantise `packed`, which holds two elements per byte and a whole number of groups."""
    return packed.new_empty((form.rows, form.cols), dtype=form.dtype)
