"""Launches one kernel for forward and one for backward. PyTorch first computes the mean of rows wider than a tile."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops.norm.launches import NormPass, dense
from rooftile.ops.norm.plans import NormTiles
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients


class LayerNormOperands(NamedTuple):
    input: Tensor
    residual: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class LayerNormOptions(NamedTuple):
    #: The output's dtype.
    dtype: torch.dtype
    eps: float
    centred: bool = True
    offset: float = 0.0
    #: The dtype that the normalised value is rounded to before the weight multiplies it.
    rounding: torch.dtype = torch.float32


def forward(
    launcher: Launcher[NormTiles], out: Gradients, like: Tensor, operands: LayerNormOperands, options: LayerNormOptions
) -> None:
    x, residual, gate, weight, bias = operands
    rows = NormPass(launcher, x, residual, gate, gated=gate is not None)
    means = _means(x if residual is None else x + residual) if options.centred and rows.is_split else None
    args = dense(weight), dense(bias), means, options.eps, options.offset, *out
    rows.run(launcher.kernels._layer_forward, 1, *args, CENTRED=options.centred, ROUNDING=options.rounding)


def backward(
    launcher: Launcher[NormTiles],
    out: Gradients,
    grad: Tensor,
    d_sum: Tensor | None,
    saved: LayerNormOperands,
    options: LayerNormOptions,
) -> None:
    rows = NormPass(launcher, saved.input, saved.gate, grad, d_sum, backward=True, gated=saved.gate is not None)
    means = _means(saved.input) if options.centred and rows.is_split else None
    args = dense(saved.weight), means, options.eps, options.offset, *out[:3], *map(rows.per_column, out[3:])
    sums = 2 + options.centred
    rows.run(launcher.kernels._layer_backward, sums, *args, CENTRED=options.centred, ROUNDING=options.rounding)


def _means(x: Tensor) -> Tensor:
    return x.mean(-1, dtype=torch.float32).contiguous()
