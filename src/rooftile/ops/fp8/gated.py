"""A gated activation and its gradients, written straight to FP8 with one scale each.

One pass finds the largest magnitude and a second casts. Both compute the activation, since that costs less than
writing it in 16 bits and reading it twice. The operands are dense matrices, whose width 16 divides.
"""

from typing import NamedTuple

from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.fp8 import plans
from rooftile.ops.fp8.launches import Cast, Quantized, clamp_for, find_scale
from rooftile.ops.fp8.op import allocate_quantized
from rooftile.runtime import tiling
from rooftile.runtime.backends import Backend
from rooftile.runtime.launch import Launcher

_Launcher = Launcher[plans.Fp8Tiles]


class GatedCast(NamedTuple):
    #: The activation is GELU's tanh form, or else SiLU.
    gelu: bool
    cast: Cast
    gradient_cast: Cast


def _forward(launcher: _Launcher, out: Quantized, gate: Tensor, up: Tensor, gating: GatedCast) -> None:
    operands, scale = (gate, up, None), launcher.scratch((2,))
    find_scale(launcher, out, scale, _magnitudes(launcher, operands, gating)[0], gating.cast)
    _cast(launcher, launcher.tiles.gated, [scale, out.data, *[None] * 7], operands, gating)


def _backward(
    launcher: _Launcher,
    out: tuple[Quantized, ...],
    gate: Tensor,
    up: Tensor,
    grad: Tensor,
    amax: Tensor,
    gating: GatedCast,
) -> None:
    operands, scales = (gate, up, grad), [launcher.scratch((2,)) for _ in out]
    find_scale(launcher, out[0], scales[0], amax, gating.cast)
    for result, scale, partials in zip(out[1:], scales[1:], _magnitudes(launcher, operands, gating), strict=True):
        find_scale(launcher, result, scale, partials, gating.gradient_cast)
    outputs = [x for scale, result in zip(scales, out, strict=True) for x in (scale, result.data, result.transposed)]
    _cast(launcher, launcher.tiles.gated_backward, outputs, operands, gating)


_Operands = tuple[Tensor, Tensor, Tensor | None]


def _magnitudes(launcher: _Launcher, operands: _Operands, gating: GatedCast) -> list[Tensor]:
    (gate, _, grad), tile, profile = operands, launcher.tiles.gated_whole, launcher.profile
    programs = min(tiling.ceil_div(gate.numel(), tile.block), tile.per_core * profile.cores, profile.max_programs)
    first, second = launcher.scratch((programs,)), None if grad is None else launcher.scratch((programs,))
    plan = tiling.Plan(programs, tile.block, tile.warps)
    launcher.launch(launcher.kernels._gated_magnitudes, plan, *operands, gate.numel(), first, second, gating.gelu)
    return [first] if second is None else [first, second]


def _cast(
    launcher: _Launcher, tile: tiling.RowTile, out: list[Tensor | None], operands: _Operands, gating: GatedCast
) -> None:
    """Launch the cast. `out` holds the scale, the data and the transpose of each of the three results."""
    rows, width = operands[0].shape
    padded = tiling.round_up(rows, gating.cast.multiple)
    plan = plans.transposing(launcher.profile, tile, padded, width)
    limits = clamp_for(launcher, gating.cast), clamp_for(launcher, gating.gradient_cast)
    args = *operands, rows, width, padded, *out, gating.gelu, *limits, not launcher.profile.rounds_fp8
    launcher.launch(launcher.kernels._gated_cast, plan, *args)


@dispatch.FP8.operator(_forward, taped=True)
def quantize_gated(backend: Backend, gate: Tensor, up: Tensor, gating: GatedCast) -> Quantized:
    return allocate_quantized(gate, gating.cast, [True, False])


@dispatch.FP8.operator(_backward, taped=True)
def quantize_gated_backward(
    backend: Backend, gate: Tensor, up: Tensor, grad: Tensor, amax: Tensor, gating: GatedCast, needs: list[bool]
) -> tuple[Quantized, Quantized, Quantized]:
    """Cast the activation, whose `amax` is given, and the two gradients.

    `needs` has two flags for each of the three: whether to write its data, and whether to write its transpose.
    """
    return (
        allocate_quantized(gate, gating.cast, needs[:2]),
        allocate_quantized(gate, gating.gradient_cast, needs[2:4]),
        allocate_quantized(gate, gating.gradient_cast, needs[4:]),
    )
