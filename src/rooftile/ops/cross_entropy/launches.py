"""One kernel reads the logits for the loss, and one rebuilds their gradient."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.objective import Options, RowOutputs, Upstream
from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch
from rooftile.runtime.library import widened


def asserts(kernels: Kernels, device: torch.device) -> bool:
    """Whether `forward` reports a bad label by itself."""
    return profile_for(device).asserts


def fused_head(kernels: Kernels, input: Tensor, linear_weight: Tensor, options: Options) -> Any:
    """What takes the exponential inside the head's matmul, if anything does here."""
    return kernels.fused_head(input, linear_weight, options) if hasattr(kernels, "fused_head") else None


def forward(
    kernels: Kernels, logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options, out: RowOutputs
) -> None:
    profile, rows, width = profile_for(logits.device, kernels), labels.shape[0], logits.shape[-1]
    with widened([logits], [out.losses]) as (logits, _):
        launch(
            kernels._forward, tiling.scan(profile, rows, width), logits.device,
            logits, *layout.rows_of(logits), rows, width, labels, weight, *_scalars(weight, options),
            out.losses, out.stats, *out.extras(),
            ADJACENT=logits.stride(-1) == 1, RAGGED=layout.is_ragged(logits), asserts=profile.asserts,
        )  # fmt: skip


def backward(
    kernels: Kernels,
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    options: Options,
    stats: Tensor,
    upstream: Upstream,
    out: Tensor,
) -> None:
    """Fill `out`, which may be the logits themselves."""
    rows, width = labels.shape[0], logits.shape[-1]
    with widened([logits], [out]) as (logits, out):
        launch(
            kernels._backward, tiling.stream(profile_for(logits.device, kernels), rows, width), logits.device,
            logits, *layout.rows_of(logits), rows, width, labels, weight, *_scalars(weight, options),
            stats, *upstream, *map(layout.step, upstream[:2]), out, layout.rows_of(out).stride,
            SHARDED=bool(options.group), IN_STEP=layout.in_step(logits, out), RAGGED=layout.is_ragged(out),
        )  # fmt: skip


def scale(kernels: Kernels, x: Tensor, factor: Tensor) -> None:
    """Multiply a contiguous tensor in place by a scalar on the device. A factor of 1 costs no pass."""
    with widened([], [x]) as (x,):
        launch(
            kernels._scale, tiling.resident(profile_for(x.device, kernels), x.numel()), x.device, x, factor, x.numel()
        )


def _scalars(weight: Tensor | None, options: Options) -> tuple[object, ...]:
    """An option that is off goes as None, which compiles its code away."""
    mean_weight = weight.mean() if weight is not None and options.label_smoothing else None
    logit_scale = None if options.logit_scale == 1 else options.logit_scale
    return mean_weight, options.ignore_index, options.label_smoothing or None, logit_scale, options.softcap
