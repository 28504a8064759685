"""The arguments and per-row results of cross entropy's back ends."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime.checks import require
from rooftile.runtime.library import compute_dtype

#: The `ignore_index` of ops that take a mask instead.
MASKED = -(2**62)


class LossOptions(NamedTuple):
    ignore_index: int
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    #: The process group and the first class of a `vocabulary.Shard`.
    group: str = ""
    vocab_start: int = 0


class LossTargets(NamedTuple):
    """What the logits are scored against, and how."""

    labels: Tensor
    #: A weight for each class.
    weight: Tensor | None
    options: LossOptions


class Extras(NamedTuple):
    """Which results to compute beside the losses."""

    entropies: bool = False
    predictions: bool = False


class LossRows(NamedTuple):
    """Each row's results. An ignored row holds zeros, except that its prediction may be anything."""

    losses: Tensor
    #: (m, log sum exp(z - m)) for some m near the largest logit. Their sum is the logsumexp L; kept apart, they stay
    #: exact for large logits. Over a sharded vocabulary, three factors for backward follow them: see `sharded`.
    stats: Tensor
    entropies: Tensor | None
    predictions: Tensor | None


class Slopes(NamedTuple):
    """The gradient with respect to each row's loss, and to its squared logsumexp. A scalar applies to every row."""

    loss: Tensor
    square: Tensor | None = None
    #: (rows, 2): the gradient with respect to each row's entropy, and that entropy.
    entropy: Tensor | None = None


def allocate_rows(like: Tensor, count: int, extras: Extras, sharded: bool = False) -> LossRows:
    dtype = compute_dtype(like.dtype)
    return LossRows(
        like.new_empty(count, dtype=dtype),
        like.new_empty((count, 5 if sharded else 2), dtype=dtype),
        like.new_empty(count, dtype=dtype) if extras.entropies else None,
        like.new_empty(count, dtype=torch.int64) if extras.predictions else None,
    )


def check_labels(targets: LossTargets, classes: int, kernel_asserts: bool = False) -> None:
    """Raise if a label is out of range, unless the kernel will assert that itself."""
    labels, ignore_index = targets.labels, targets.options.ignore_index
    if kernel_asserts and not labels.is_cpu:
        return
    valid = ((labels >= 0) & (labels < classes)) | (labels == ignore_index)
    message = f"target must be in [0, {classes}) or equal ignore_index ({ignore_index})"
    if ignore_index == MASKED:
        message = f"tokens must be in [0, {classes}) wherever the mask is set"
    if labels.is_cpu and not valid.all():
        message += f", got {labels[~valid][0].item()}"
    require(valid, IndexError, message)
