"""Two stages find the amax, and a third pass casts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.fp8 import plans
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher

_Launcher = Launcher[plans.Fp8Tiles]


class Cast(NamedTuple):
    dtype: torch.dtype
    #: Whether the amax is found by atomics.
    atomic: bool
    amax_epsilon: float = 0.0
    power_of_two: bool = False
    #: A matrix's sizes are padded with zeros to a multiple of this.
    multiple: int = 1
    #: Whether an infinite amax becomes the inverse scale, so that the saturating cast does not hide an overflow.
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


class _Matrix(NamedTuple):
    """A matrix with contiguous rows that starts where `tensor` does. Its fields are a kernel's first four arguments."""

    tensor: Tensor
    stride: int
    rows: int
    width: int

    @property
    def vector(self) -> int:
        return layout.vector(self.width, self.stride)


def _matrix(x: Tensor) -> _Matrix:
    operands: Any = layout.strided(x)[0]
    return _Matrix(operands[0], operands[1], x.shape[:-1].numel(), x.shape[-1])


def _as_one_row(x: Tensor) -> list[_Matrix]:
    """View a contiguous tensor as one row and perhaps a short tail, so that any width gets wide loads."""
    parts = layout.flat_parts(x.numel())
    pieces = [x] if len(parts) == 1 else [x.view(-1)[part] for part in parts]
    return [_Matrix(piece, piece.numel(), 1, piece.numel()) for piece in pieces]


def _padded(x: _Matrix, cast: Cast) -> tuple[int, int]:
    return tiling.round_up(x.rows, cast.multiple), tiling.round_up(x.width, cast.multiple)


def amax(launcher: _Launcher, out: Tensor, input: Tensor, atomic: bool) -> None:
    partials = _first_stage(launcher, input, atomic, out)
    if partials is not out:
        args = partials, partials.numel(), out, None, None, 0.0, 0.0, False, False
        plan = tiling.Plan(1, *plans.TUNING.tiles(launcher.profile, "triton").finish)
        launcher.launch(launcher.kernels._finish, plan, *args)


def quantize(launcher: _Launcher, out: Quantized, input: Tensor, known_amax: Tensor | None, cast: Cast) -> None:
    scale, data = launcher.scratch((2,)), out.data
    partials = _first_stage(launcher, input, cast.atomic, out.amax) if known_amax is None else known_amax
    find_scale(launcher, out, scale, partials, cast)
    if not input.numel():
        return
    if data is not None and out.transposed is None and data.shape == input.shape and input.is_contiguous():
        for piece, target in zip(_as_one_row(input), _as_one_row(data), strict=True):
            _cast(launcher, (target.tensor, None), piece, scale, (1, piece.width), cast, by_row=False)
    else:
        x = _matrix(input)
        _cast(launcher, (data, out.transposed), x, scale, _padded(x, cast), cast, by_row=False)


def find_scale(launcher: _Launcher, out: Quantized, scale: Tensor, partials: Tensor, cast: Cast) -> None:
    """Reduce `partials` to the amax, fill `out`'s two scalars, and write two copies of the scale to `scale`."""
    args = partials, partials.numel(), out.amax, scale, out.scale_inv, torch.finfo(cast.dtype).max, cast.amax_epsilon
    plan = tiling.Plan(1, *launcher.tiles.finish)
    launcher.launch(launcher.kernels._finish, plan, *args, cast.power_of_two, cast.keeps_inf)


def clamp_for(launcher: _Launcher, cast: Cast) -> float | None:
    """Return the limit that a kernel must clamp to, or None if the device's own cast saturates."""
    return None if launcher.profile.saturates_fp8 else torch.finfo(cast.dtype).max


def quantize_rows(launcher: _Launcher, out: QuantizedRows, input: Tensor, cast: Cast) -> None:
    x, profile, tiles = _matrix(input), launcher.profile, launcher.tiles
    rows, width = _padded(x, cast)
    plan = plans.transposing(profile, tiles.transposing, rows, width)
    steps, blocks = tiling.ceil_div(rows, plan.rows), tiling.ceil_div(width, plan.block)
    # Each tile writes the largest magnitudes of its part of the rows, and of the columns.
    of_rows = None if out.data is None else input.new_empty((blocks, rows), dtype=torch.int32)
    of_cols = None if out.transposed is None else input.new_empty((steps, width), dtype=torch.int32)
    launcher.launch(launcher.kernels._line_magnitudes, plan, *x, of_rows, of_cols, rows, width, x.vector)
    scale = input.new_empty(rows + width, dtype=torch.float32)
    for partials, own, inverse in (of_rows, scale, out.scale_inv), (of_cols, scale[rows:], out.transposed_scale_inv):
        if partials is not None:
            plan = plans.lines(profile, tiles.lines, partials.shape[1])
            args = partials, *partials.shape, own, inverse, torch.finfo(cast.dtype).max, cast.keeps_inf
            launcher.launch(launcher.kernels._finish_lines, plan, *args)
    _cast(launcher, (out.data, out.transposed), x, scale, (rows, width), cast, by_row=True)


def _cast(
    launcher: _Launcher,
    out: tuple[Tensor | None, Tensor | None],
    x: _Matrix,
    scale: Tensor,
    padded: tuple[int, int],
    cast: Cast,
    by_row: bool,
) -> None:
    """Launch the cast. `out` holds the data and its transpose, of which either may be None."""
    profile, transposed, (rows, width) = launcher.profile, out[1] is not None, padded
    if transposed:
        plan = plans.transposing(profile, launcher.tiles.transposing, rows, width)
    else:
        plan = tiling.tiled(profile, launcher.tiles.cast, rows, width)
    operands = *x, scale, *out, rows, width, tiling.ceil_div(width, plan.block), by_row
    vectors = x.vector, _vector(width), transposed and _vector(rows)
    launcher.launch(
        launcher.kernels._cast, plan, *operands, clamp_for(launcher, cast), not profile.rounds_fp8, *vectors
    )


def _vector(size: int) -> int:
    """Return the vector width for FP8 rows of this size. A 16-byte store holds 16 elements."""
    return 16 if size % 16 == 0 else layout.vector(size)


def _first_stage(launcher: _Launcher, x: Tensor, atomic: bool, slot: Tensor) -> Tensor:
    """Return partial maxima of |x|, one for each program. With atomics or a single program, that is just `slot`."""
    if not x.is_contiguous():
        # The order plays no part, so a transposed tensor is as good as a dense one.
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    pieces = _as_one_row(x) if x.is_contiguous() else [_matrix(x)]
    grids = [plans.whole_tensor(launcher.profile, launcher.tiles.whole, piece.rows, piece.width) for piece in pieces]
    count = sum([plan.programs for plan in grids])
    atomic = atomic and launcher.profile.atomics and count > 1
    partials = launcher.zero(slot) if atomic else slot if count == 1 else launcher.scratch((count,))
    first = 0
    for piece, plan in zip(pieces, grids, strict=True):
        args = *piece, tiling.ceil_div(piece.width, plan.block), partials, first, atomic, piece.vector
        launcher.launch(launcher.kernels._magnitudes, plan, *args)
        first += plan.programs
    return partials
