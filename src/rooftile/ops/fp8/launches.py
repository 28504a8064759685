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


class Quantized(NamedTuple):
    data: Tensor | None
    transposed: Tensor | None
    scale_inv: Tensor
    amax: Tensor


def amax(launcher: _Launcher, out: Tensor, input: Tensor, atomic: bool) -> None:
    partials = _first_stage(launcher, input, atomic, out)
    if partials is not out:
        args = partials, partials.numel(), out, None, None, 0.0, 0.0
        launcher.launch(launcher.kernels._finish, tiling.Plan(1, *launcher.tiles.finish), *args, POWER_OF_TWO=False)


def quantize(launcher: _Launcher, out: Quantized, input: Tensor, known_amax: Tensor | None, cast: Cast) -> None:
    profile, tiles, limit = launcher.profile, launcher.tiles, torch.finfo(cast.dtype).max
    scale, data, transposed = out.scale_inv.new_empty(2), out.data, out.transposed is not None
    partials = _first_stage(launcher, input, cast.atomic, scale.new_empty(())) if known_amax is None else known_amax
    args = partials, partials.numel(), out.amax, scale, out.scale_inv, limit, cast.amax_epsilon
    launcher.launch(launcher.kernels._finish, tiling.Plan(1, *tiles.finish), *args, POWER_OF_TWO=cast.power_of_two)
    if not input.numel():
        return
    pieces: list[tuple[Tensor, Tensor | None]]
    flat = data is not None and not transposed and data.shape == input.shape and input.is_contiguous()
    if flat and data is not None:
        # As one row, any width gets wide loads and full tiles.
        pieces = [(input.view(1, -1)[:, part], data.view(1, -1)[:, part]) for part in layout.flat_parts(data.numel())]
    else:
        pieces = [(layout.matrix(input), data)]
    rounding = {"LIMIT": None if profile.saturates_fp8 else limit, "ROUND_TO_ODD": not profile.rounds_fp8}
    for x, piece in pieces:
        rows, width = (size if flat else tiling.round_up(size, cast.multiple) for size in x.shape)
        if transposed:
            plan = plans.transposing(profile, tiles.transposing, rows, width)
        else:
            plan = tiling.tiled(profile, tiles.cast, rows, width)
        operands, vec = layout.strided(x)
        operands += *x.shape, scale, piece, out.transposed, rows, width, tiling.ceil_div(width, plan.block)
        vectors = {"VEC": vec, "OUT_VEC": _vector(width), "TRANSPOSED_VEC": transposed and _vector(rows)}
        launcher.launch(launcher.kernels._cast, plan, *operands, asserts=False, **rounding, **vectors)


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
