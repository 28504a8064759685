"""Launches the norms' kernels.

Every kernel works on tiles of rows. If a row is wider than a tile, the kernel runs twice: a "reduce" phase writes each
block's row sums, and an "apply" phase reads their totals. In backward a few programs loop over the rows, keep the
parameters' gradients in registers and write one fp32 partial sum each. Those are then added in a fixed order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.norm import plans
from rooftile.runtime import layout, tiling
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients

_Launcher = Launcher[plans.NormTiles]


class RMSOptions(NamedTuple):
    eps: float
    offset: float
    #: The dtype that the normalised value is rounded to before the weight multiplies it, or None.
    rounding: torch.dtype | None
    #: The output's dtype.
    dtype: torch.dtype


def written_dtype(
    dtype: torch.dtype, weight: Tensor | None, casting: str, wanted: torch.dtype | None = None
) -> torch.dtype:
    """Choose the dtype in which a kernel writes the RMS norm of a `dtype` tensor.

    `wanted` replaces the result's dtype only if that is fp32. A narrower result must be rounded to its own dtype first.
    """
    if weight is not None and casting == "llama" and weight.dtype != dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    return wanted if wanted is not None and dtype == torch.float32 else dtype


def rms_norm_forward(
    launcher: _Launcher, out: Gradients, x: Tensor, residual: Tensor | None, weight: Tensor | None, options: RMSOptions
) -> None:
    rows, args = NormPass(launcher, x, residual), (dense(weight), options.eps, options.offset, *out)
    rows.run(launcher.kernels._rms_forward, 1, *args, ROUNDING=options.rounding or torch.float32)


def rms_norm_backward(
    launcher: _Launcher,
    out: Gradients,
    x: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    d_sum: Tensor | None,
    options: RMSOptions,
) -> None:
    rows, (d_input, d_residual, d_weight) = NormPass(launcher, x, grad, d_sum, backward=True), out
    args = dense(weight), options.eps, options.offset, d_input, d_residual, rows.per_column(d_weight)
    rows.run(launcher.kernels._rms_backward, 2, *args, ROUNDING=options.rounding or torch.float32)


def dyt_forward(
    launcher: _Launcher, out: Tensor, x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    NormPass(launcher, x, whole=False).run(launcher.kernels._dyt_forward, 0, alpha, dense(weight), dense(bias), out)


def dyt_backward(launcher: _Launcher, out: Gradients, x: Tensor, alpha: Tensor, weight: Tensor, grad: Tensor) -> None:
    rows, (d_input, d_alpha, d_weight, d_bias) = NormPass(launcher, x, grad, backward=True, whole=False), out
    partials = rows.per_program(d_alpha), rows.per_column(d_weight), rows.per_column(d_bias)
    rows.run(launcher.kernels._dyt_backward, 0, alpha, dense(weight), d_input, *partials)


def poly_forward(launcher: _Launcher, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> None:
    NormPass(launcher, x, heavy=True).run(launcher.kernels._poly_forward, 3, dense(weight), bias, eps, out)


def poly_backward(launcher: _Launcher, out: Gradients, x: Tensor, weight: Tensor, grad: Tensor, eps: float) -> None:
    rows, (d_input, d_weight, d_bias) = NormPass(launcher, x, grad, backward=True, heavy=True), out
    args = dense(weight), eps, d_input, rows.per_program(d_weight), rows.per_program(d_bias)
    rows.run(launcher.kernels._poly_backward, 6, *args)


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


class NormPass:
    """Plans and launches one kernel's pass over tensors of one shape.

    `whole` says that the kernel sums along rows. A `heavy` kernel keeps more values per element than a plain norm.
    """

    def __init__(
        self,
        launcher: _Launcher,
        x: Tensor,
        *others: Tensor | None,
        backward: bool = False,
        whole: bool = True,
        gated: bool = False,
        heavy: bool = False,
    ) -> None:
        self._launcher, self._x = launcher, x
        self._operands, self._vec = layout.strided(x, *others, partly=launcher.tiles.part_vectors)
        self._width = x.shape[-1]
        self._rows = x.numel() // self._width if self._width else x.shape[:-1].numel()
        tensors = [t for t in (x, *others) if t is not None]
        lean = not heavy and len(tensors) <= 1 + backward
        tile = launcher.tiles.for_pass(backward, whole, self._width, self._vec, gated, lean)
        # Only wide loads can be prefetched.
        element_bytes = sum([t.itemsize for t in tensors]) if backward and self._vec > 1 else 0
        self._plan = tiling.whole_rows(launcher.profile, tile, self._rows, self._width, element_bytes)
        self._blocks = tiling.ceil_div(self._width, self._plan.block)
        #: Whether a row is wider than a tile.
        self.is_split = self._blocks > 1
        # In backward, the count of programs that share a block of columns.
        self._groups = tiling.ceil_div(self._plan.programs, max(1, self._blocks)) if backward else None
        # Each entry has a gradient's partial sums, the gradient itself, and the partial sums' shape.
        self._partials: list[tuple[Tensor, Tensor, int, int]] = []

    def per_column(self, gradient: Tensor | None) -> Tensor | None:
        """Return a buffer for the partial sums of a gradient that is as wide as a row. `run` adds them up."""
        return self._partial(gradient, 1)

    def per_program(self, gradient: Tensor | None) -> Tensor | None:
        """Like `per_column`, but for the gradient of a few scalars, to which every block of columns contributes."""
        return self._partial(gradient, self._blocks)

    def run(self, kernel: Any, row_sums: int, *args: Any, **constants: Any) -> None:
        launcher, plan = self._launcher, self._plan
        args, constants["VEC"] = (*self._operands, self._rows, self._width, self._blocks, *args), self._vec
        constants["LIVE"] = tiling.live_lanes(launcher.profile, plan, self._width, self._vec)
        if self._groups is not None:
            args, constants["STAGES"] = (*args, self._groups), plan.stages
            # `WARPS` enables two optimisations that help only on devices with warps. Ascend's compiler rejects one of
            # them and has no room for the other.
            constants["WARPS"] = launcher.profile.warp_size > 0
        if not row_sums:
            launcher.launch(kernel, plan, *args, **constants)
        elif not self.is_split:
            launcher.launch(kernel, plan, *args, None, PHASE="whole", **constants)
        else:
            sums = self._x.new_empty((row_sums, self._rows, self._blocks), dtype=torch.float32)
            launcher.launch(kernel, plan, *args, sums, PHASE="reduce", **constants)
            launcher.launch(kernel, plan, *args, sums.sum(2), PHASE="apply", **constants)
        if self._partials:
            plan = plans.column_sums(launcher.profile, launcher.tiles.partials, *[p[2:] for p in self._partials])
            first, second, third, *_ = *self._partials, (None, None, 0, 0), (None, None, 0, 0)
            launcher.launch(launcher.kernels._sum_partials, plan, *first, *second, *third)

    def _partial(self, gradient: Tensor | None, per_group: int) -> Tensor | None:
        assert self._groups is not None
        if gradient is None or self._groups * per_group == 1:
            return gradient
        shape = self._groups * per_group, gradient.numel()
        partials = self._launcher.scratch(shape)
        self._partials.append((partials, gradient, *shape))
        return partials
