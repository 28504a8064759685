"""Two stages find the amax, and a third pass casts."""

import torch
from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted


def amax(kernels: Kernels, input: Tensor, atomic: bool, out: Tensor) -> None:
    partials = _first_stage(kernels, input, atomic, out)
    if partials is not out:
        _second_stage(kernels, partials, out, None, None)


def quantize(
    kernels: Kernels, input: Tensor, known_amax: Tensor | None, atomic: bool, dtype: torch.dtype | None,
    wide_range: bool, amax_epsilon: float, power_of_two: bool, needs: list[bool], multiple: int, data: Tensor,
    transposed: Tensor, scale_inv: Tensor, largest: Tensor,
) -> None:  # fmt: skip
    profile, scale = profile_for(input.device), scale_inv.new_empty(2)
    partials = _first_stage(kernels, input, atomic, scale.new_empty(())) if known_amax is None else known_amax
    _second_stage(kernels, partials, largest, scale, scale_inv, torch.finfo(data.dtype).max, amax_epsilon, power_of_two)
    if not input.numel():
        return
    if not needs[1] and data.shape == input.shape and input.is_contiguous():
        # As one row, any width gets wide loads and full tiles.
        pieces = [(input.view(1, -1)[:, part], data.view(1, -1)[:, part]) for part in layout.flat_parts(data.numel())]
    else:
        pieces = [(layout.matrix(input), data)]
    for x, out in pieces:
        rows, width = (tiling.round_up(size, multiple) if needs[1] or out is data else size for size in x.shape)
        operands, vec = layout.strided(x)
        plan = (
            tiling.transposing(profile, rows, width) if needs[1] else tiling.tiled(profile, profile.cast, rows, width)
        )
        launch(
            kernels._cast, plan, x.device, *operands, *x.shape, scale, wanted(out), wanted(transposed), rows, width,
            tiling.ceil_div(width, plan.block), LIMIT=None if profile.saturates else torch.finfo(data.dtype).max,
            VEC=vec, OUT_VEC=_vector(width), TRANSPOSED_VEC=needs[1] and _vector(rows),
        )  # fmt: skip


def _vector(size: int) -> int:
    """Sixteen bytes are sixteen elements here."""
    return 16 if size % 16 == 0 else layout.vector(size)


def _first_stage(kernels: Kernels, input: Tensor, atomic: bool, slot: Tensor) -> Tensor:
    """Magnitudes of which the largest is the input's: one for each program, or by atomics only `slot`."""
    profile = profile_for(input.device)
    # The order plays no part, so a transposed tensor is as good as a dense one.
    x = input.permute(sorted(range(input.dim()), key=input.stride, reverse=True))
    pieces = (
        [x.view(1, -1)[:, part] for part in layout.flat_parts(x.numel())] if x.is_contiguous() else [layout.matrix(x)]
    )
    plans = [tiling.whole_tensor(profile, *piece.shape) for piece in pieces]
    count = sum(plan.programs for plan in plans)
    atomic = atomic and profile.atomics and count > 1
    partials = slot.zero_() if atomic else slot if count == 1 else slot.new_empty(count)
    for number, (piece, plan) in enumerate(zip(pieces, plans, strict=True)):
        operands, vec = layout.strided(piece)
        launch(
            kernels._magnitudes, plan, x.device, *operands, *piece.shape, tiling.ceil_div(piece.shape[1], plan.block),
            partials, number and plans[0].programs, ATOMIC=atomic, VEC=vec,
        )  # fmt: skip
    return partials


def _second_stage(
    kernels: Kernels, partials: Tensor, largest: Tensor, scale: Tensor | None, scale_inv: Tensor | None,
    limit: float = 0.0, amax_epsilon: float = 0.0, power_of_two: bool = False,
) -> None:  # fmt: skip
    plan = tiling.Plan(1, *profile_for(partials.device).scan)
    args = partials, partials.numel(), largest, scale, scale_inv, limit, amax_epsilon
    launch(kernels._finish, plan, partials.device, *args, POWER_OF_TWO=power_of_two)
