"""Two stages find the amax, and a third pass casts."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops.fp8 import plans
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher

_Launcher = Launcher[plans.Tiles]


class Cast(NamedTuple):
    dtype: torch.dtype
    #: Whether the amax is found by atomics.
    atomic: bool
    amax_epsilon: float = 0.0
    power_of_two: bool = False
    #: Zeros pad a matrix's sizes to a multiple of this.
    multiple: int = 1
    #: Whether an inf, which the cast saturates, lives on as the inverse scale.
    keeps_inf: bool = False


class Quantized(NamedTuple):
    data: Tensor | None
    transposed: Tensor | None
    scale_inv: Tensor
    amax: Tensor


class QuantizedRows(NamedTuple):
    data: Tensor | None
    scale_inv: Tensor | None
    transposed: Tensor | None
    transposed_scale_inv: Tensor | None


def amax(launcher: _Launcher, out: Tensor, input: Tensor, atomic: bool) -> None:
    partials = _first_stage(launcher, input, atomic, out)
    if partials is not out:
        args = partials, partials.numel(), out, None, None, 0.0, 0.0, False, False
        launcher.launch(launcher.kernels._finish, tiling.Plan(1, *launcher.tiles.finish), *args)


def quantize(launcher: _Launcher, out: Quantized, input: Tensor, known_amax: Tensor | None, cast: Cast) -> None:
    scale, data, transposed = out.scale_inv.new_empty(2), out.data, out.transposed is not None
    partials = _first_stage(launcher, input, cast.atomic, scale.new_empty(())) if known_amax is None else known_amax
    find_scale(launcher, out, scale, partials, cast)
    if not input.numel():
        return
    pieces: list[tuple[Tensor, Tensor | None]]
    flat = data is not None and not transposed and data.shape == input.shape and input.is_contiguous()
    if flat and data is not None:
        # As one row, any width gets wide loads and full tiles.
        pieces = [(input.view(1, -1)[:, part], data.view(1, -1)[:, part]) for part in layout.flat_parts(data.numel())]
    else:
        pieces = [(layout.matrix(input), data)]
    for x, piece in pieces:
        rows, width = (size if flat else tiling.round_up(size, cast.multiple) for size in x.shape)
        _cast(launcher, (piece, out.transposed), x, scale, (rows, width), cast, by_row=False)


def find_scale(launcher: _Launcher, out: Quantized, scale: Tensor, partials: Tensor, cast: Cast) -> None:
    """From the largest of some magnitudes. It fills `out`'s two scalars, and writes the scale twice."""
    args = partials, partials.numel(), out.amax, scale, out.scale_inv, torch.finfo(cast.dtype).max, cast.amax_epsilon
    plan = tiling.Plan(1, *launcher.tiles.finish)
    launcher.launch(launcher.kernels._finish, plan, *args, cast.power_of_two, cast.keeps_inf)


def clamp_for(launcher: _Launcher, cast: Cast) -> float | None:
    """What a kernel must clamp to, where the device's own cast does not saturate."""
    return None if launcher.profile.saturates_fp8 else torch.finfo(cast.dtype).max


def quantize_rows(launcher: _Launcher, out: QuantizedRows, input: Tensor, cast: Cast) -> None:
    x, profile, tiles = layout.matrix(input), launcher.profile, launcher.tiles
    rows, width = (tiling.round_up(size, cast.multiple) for size in x.shape)
    plan = plans.transposing(profile, tiles.transposing, rows, width)
    steps, blocks = tiling.ceil_div(rows, plan.rows), tiling.ceil_div(width, plan.block)
    # Each tile leaves the largest magnitudes of its part of the rows, and of the columns.
    of_rows = None if out.data is None else x.new_empty((blocks, rows), dtype=torch.int32)
    of_cols = None if out.transposed is None else x.new_empty((steps, width), dtype=torch.int32)
    operands, vec = layout.strided(x)
    launcher.launch(launcher.kernels._line_magnitudes, plan, *operands, *x.shape, of_rows, of_cols, rows, width, vec)
    scale = x.new_empty(rows + width, dtype=torch.float32)
    for partials, own, inverse in (of_rows, scale, out.scale_inv), (of_cols, scale[rows:], out.transposed_scale_inv):
        if partials is not None:
            plan = plans.lines(profile, tiles.lines, partials.shape[1])
            args = partials, *partials.shape, own, inverse, torch.finfo(cast.dtype).max, cast.keeps_inf
            launcher.launch(launcher.kernels._finish_lines, plan, *args)
    _cast(launcher, (out.data, out.transposed), x, scale, (rows, width), cast, by_row=True)


def _cast(
    launcher: _Launcher,
    out: tuple[Tensor | None, Tensor | None],
    x: Tensor,
    scale: Tensor,
    padded: tuple[int, int],
    cast: Cast,
    by_row: bool,
) -> None:
    """`out` is the data and its transpose."""
    profile, transposed, (rows, width) = launcher.profile, out[1] is not None, padded
    if transposed:
        plan = plans.transposing(profile, launcher.tiles.transposing, rows, width)
    else:
        plan = tiling.tiled(profile, launcher.tiles.cast, rows, width)
    operands, vec = layout.strided(x)
    operands += *x.shape, scale, *out, rows, width, tiling.ceil_div(width, plan.block), by_row
    limit = clamp_for(launcher, cast)
    vectors = {"VEC": vec, "OUT_VEC": _vector(width), "TRANSPOSED_VEC": transposed and _vector(rows)}
    launcher.launch(launcher.kernels._cast, plan, *operands, limit, not profile.rounds_fp8, asserts=False, **vectors)


def _vector(size: int) -> int:
    """Sixteen bytes are sixteen elements here."""
    return 16 if size % 16 == 0 else layout.vector(size)


def _first_stage(launcher: _Launcher, x: Tensor, atomic: bool, slot: Tensor) -> Tensor:
    """Magnitudes of which the largest is x's: one for each program, or by atomics only `slot`."""
    if not x.is_contiguous():
        # The order plays no part, so a transposed tensor is as good as a dense one.
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    parts = layout.flat_parts(x.numel()) if x.is_contiguous() else []
    x = x.view(1, -1) if parts else layout.matrix(x)
    pieces = [x[:, part] for part in parts] if len(parts) > 1 else [x]
    grids = [plans.whole_tensor(launcher.profile, launcher.tiles.whole, *piece.shape) for piece in pieces]
    count = sum([plan.programs for plan in grids])
    atomic = atomic and launcher.profile.atomics and count > 1
    partials = slot.zero_() if atomic else slot if count == 1 else slot.new_empty(count)
    first = 0
    for piece, plan in zip(pieces, grids, strict=True):
        (operands, vec), (rows, width) = layout.strided(piece), piece.shape
        args = *operands, rows, width, tiling.ceil_div(width, plan.block), partials, first
        launcher.launch(launcher.kernels._magnitudes, plan, *args, ATOMIC=atomic, VEC=vec)
        first += plan.programs
    return partials
