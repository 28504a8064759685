"""How the norms' kernels go over their rows.

Every kernel works on tiles of rows. Where a row is wider than a tile, the kernel runs twice: a "reduce" phase leaves
each block's row sums, and an "apply" phase reads their totals. In backward a few programs loop over the rows, keep the
parameters' gradients in registers and leave one fp32 partial each, which are summed in a fixed order.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted
from rooftile.runtime.profiles import Profile, RowTile


def rms_norm_forward(
    kernels: Kernels, input: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, offset: float,
    rounding: torch.dtype | None, out: Tensor, summed: Tensor,
) -> None:  # fmt: skip
    args = _dense(weight), eps, offset, out, wanted(summed)
    _Pass(kernels, input, residual).run(kernels._rms_forward, 1, *args, ROUNDING=rounding or torch.float32)


def rms_norm_backward(
    kernels: Kernels, x: Tensor, weight: Tensor | None, grad: Tensor, d_sum: Tensor | None, eps: float, offset: float,
    rounding: torch.dtype | None, input_dtype: torch.dtype, residual_dtype: torch.dtype, needs: list[bool],
    d_input: Tensor, d_residual: Tensor, d_weight: Tensor,
) -> None:  # fmt: skip
    rows = _Pass(kernels, x, grad, d_sum, backward=True)
    args = _dense(weight), eps, offset, wanted(d_input), wanted(d_residual), rows.per_column(d_weight)
    rows.run(kernels._rms_backward, 2, *args, ROUNDING=rounding or torch.float32)


def dyt_forward(
    kernels: Kernels, input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _Pass(kernels, input, whole=False).run(kernels._dyt_forward, 0, alpha, _dense(weight), _dense(bias), out)


def dyt_backward(
    kernels: Kernels, input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor,
    needs: list[bool], d_input: Tensor, d_alpha: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    rows = _Pass(kernels, input, grad, backward=True, whole=False)
    partials = rows.per_program(d_alpha), rows.per_column(d_weight), rows.per_column(d_bias)
    rows.run(kernels._dyt_backward, 0, alpha, _dense(weight), wanted(d_input), *partials)


def poly_norm_forward(
    kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor
) -> None:
    _Pass(kernels, input).run(kernels._poly_forward, 3, _dense(weight), bias, eps, out)


def poly_norm_backward(
    kernels: Kernels, input: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor, eps: float, needs: list[bool],
    d_input: Tensor, d_weight: Tensor, d_bias: Tensor,
) -> None:  # fmt: skip
    rows = _Pass(kernels, input, grad, backward=True)
    args = _dense(weight), eps, wanted(d_input), rows.per_program(d_weight), rows.per_program(d_bias)
    rows.run(kernels._poly_backward, 6, *args)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _tile(profile: Profile, backward: bool, whole: bool, aligned: bool) -> RowTile:
    if not aligned:
        tile = profile.unaligned if whole else profile.unaligned._replace(widest=profile.unaligned.block)
        return tile if backward else tile._replace(per_core=0)
    if whole:
        return profile.norm_backward if backward else profile.norm
    return profile.columns if backward else RowTile(*profile.stream, widest=profile.columns.widest)


class _Pass:
    """One kernel's pass over tensors of one shape. Without `whole`, it has no sums along rows."""

    def __init__(
        self, kernels: Kernels, x: Tensor, *others: Tensor | None, backward: bool = False, whole: bool = True
    ) -> None:
        self._kernels, self._x, self._profile = kernels, x, profile_for(x.device, kernels)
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
            # Two steps serve only to suit warps, and Ascend's compiler refuses one and has no room for the other.
            constants["WARPS"] = self._profile.warp_size > 0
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
            launch(self._kernels._sum_partials, plan, device, *itertools.chain(*operands))

    def _partial(self, gradient: Tensor, per_group: int) -> Tensor | None:
        assert self._groups is not None
        if not gradient.numel() or self._groups * per_group == 1:
            return wanted(gradient)
        partials = gradient.new_empty((self._groups * per_group, gradient.numel()), dtype=torch.float32)
        self._partials.append((partials, gradient))
        return partials
