"""Launches the AdamW kernels, once for each set of tensors that share a `Kind`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.adamw import plans
from rooftile.ops.adamw.operands import GradientScaling, StepSettings, noise_bits, smallest_binade
from rooftile.ops.adamw.plans import AdamWTiles
from rooftile.ops.adamw.torch import log_of
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import ceil_div


class Kind(NamedTuple):
    """What a launch's tensors have in common."""

    weight: torch.dtype
    grad: torch.dtype
    has_scales: bool
    has_compensation: bool
    #: Whether 16 divides each size and each address, so that loads can be wide.
    aligned: bool


class Listed(NamedTuple):
    """Tensors of one `Kind`, described by a table of addresses on their device."""

    table: Tensor
    tensors: int
    chunks: int
    kind: Kind


def sum_of_squares(launcher: Launcher[AdamWTiles], listed: Listed) -> Tensor:
    table, tensors, chunks, kind = listed
    plan, sums = plans.plan(launcher.profile, launcher.tiles, chunks), launcher.scratch([chunks])
    constants: dict[str, Any] = {"GRAD": kind.grad, "ALIGNED": kind.aligned, "TILES": launcher.tiles.tiles}
    launcher.launch(launcher.kernels._adamw_squares, plan, table, tensors, chunks, sums, **constants)
    return sums.sum()


def update(launcher: Launcher[AdamWTiles], listed: Listed, settings: StepSettings, scaling: GradientScaling) -> None:
    (table, tensors, chunks, kind), (lr, first_beta, second_beta, eps, weight_decay, at_random) = listed, settings
    counting = plans.plan(launcher.profile, launcher.tiles, ceil_div(tensors, launcher.tiles.groups))
    launcher.launch(launcher.kernels._adamw_count, counting, table, tensors, scaling.skip)
    rate = (lr, 0.0) if isinstance(lr, Tensor) else (None, lr)
    betas = 1 - first_beta, log_of(first_beta), second_beta, 1 - second_beta, log_of(second_beta)
    launcher.launch(
        launcher.kernels._adamw,
        plans.plan(launcher.profile, launcher.tiles, chunks),
        *(table, tensors, chunks, *scaling, *rate, *betas, eps, weight_decay),
        WEIGHT=kind.weight,
        GRAD=kind.grad,
        SMALLEST=smallest_binade(kind.weight),
        EPS=torch.finfo(kind.weight).eps,
        NOISE_BITS=noise_bits(kind.weight),
        AT_RANDOM=at_random and kind.weight.itemsize == 2,
        SCALED=kind.has_scales,
        COMPENSATED=kind.has_compensation,
        ALIGNED=kind.aligned,
        TILES=launcher.tiles.tiles,
    )
