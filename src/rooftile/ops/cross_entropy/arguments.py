"""The arguments and the result that both cross entropies share."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops.cross_entropy.loss import CrossEntropy, Reduction
from rooftile.ops.cross_entropy.rows import LossOptions, LossTargets
from rooftile.runtime import checks
from rooftile.runtime.library import compute_dtype, record

# Kernels count columns in 32 bits.
_MAX_CLASSES = 2**30


@record
@dataclass(frozen=True)
class CrossEntropyResult:
    """Only `loss` is differentiable."""

    loss: Tensor
    #: The z term, reduced like the loss and included in it.
    z_loss: Tensor
    #: The share of non-ignored rows whose prediction is their label.
    accuracy: Tensor
    #: The argmax of each row: the lowest class at a tie, and -1 where the row is ignored.
    predictions: Tensor


def check_classes(classes: int, sharded: bool = False) -> None:
    """Check the count of classes, which may be zero only in a rank's shard."""
    if not (0 if sharded else 1) <= classes <= _MAX_CLASSES:
        raise ValueError(f"the logits must have 1 to {_MAX_CLASSES} classes, got {classes}")


def checked_targets(
    input: Tensor, classes: int, target: Tensor, weight: Tensor | None, options: LossOptions, shard: vocabulary.Shard
) -> LossTargets:
    check_classes(classes, sharded=bool(shard.group))
    checks.tensor("target", target, checks.INTEGERS, shape=input.shape[:-1], device=input.device)
    if weight is not None:
        checks.tensor("weight", weight, shape=(classes,), device=input.device)
        weight = weight.detach().to(compute_dtype(input.dtype)).contiguous()
    options = LossOptions(
        checks.integer("ignore_index", options.ignore_index),
        checks.number("label_smoothing", options.label_smoothing, 0, 1),
        checks.number("logit_scale", options.logit_scale),
        None if options.softcap is None else checks.divisor("softcap", options.softcap),
        shard.group,
        shard.start,
    )
    return LossTargets(target.long().reshape(-1).contiguous(), weight, options)


def checked_reduction(
    input: Tensor, targets: LossTargets, reduction: Any, z_loss: float, normalizer: float | Tensor | None
) -> Reduction:
    """Check the reduction's arguments, and compute a mean's divisors."""
    checks.one_of("reduction", reduction, ("mean", "sum", "none"))
    z_loss = checks.number("z_loss", z_loss, 0)
    if normalizer is not None:
        divisor = checked_normalizer(normalizer, reduction, input)
        return Reduction(reduction, z_loss, divisor, divisor)
    if reduction != "mean":
        return Reduction(reduction, z_loss)
    labels, weight, options = targets
    kept = labels != options.ignore_index
    count = kept.sum().clamp_min(1)
    if weight is None:
        return Reduction(reduction, z_loss, count, count)
    # A label outside `weight` is another rank's, or else is invalid, which the forward pass reports.
    local = labels - options.vocab_start
    total = F.pad(weight, (0, 1))[local.where(kept & (local >= 0) & (local < len(weight)), len(weight))].sum()
    total = vocabulary.total(total, options.group) if options.group else total
    return Reduction(reduction, z_loss, _zero_to_inf(total), count)


def result(loss: CrossEntropy, shape: torch.Size, outputs: tuple[Any, ...]) -> Tensor | CrossEntropyResult:
    value: Tensor = outputs[0].view(shape) if loss.reduction.kind == "none" else outputs[0]
    penalty, predictions = outputs[2:]
    if predictions is None:
        return value
    labels, _, options = loss.targets
    kept = labels != options.ignore_index
    accuracy = ((predictions == labels) & kept).sum(dtype=value.dtype) / kept.sum().clamp_min(1)
    penalty = torch.zeros_like(value) if penalty is None else penalty.detach().view_as(value)
    return CrossEntropyResult(value, penalty, accuracy, predictions.where(kept, -1).view(shape))


def checked_normalizer(normalizer: float | Tensor, reduction: str, like: Tensor) -> Tensor:
    if reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    return as_divisor(normalizer, like)


def as_divisor(normalizer: float | Tensor, like: Tensor) -> Tensor:
    """Check a normalizer, and return it as a scalar on the device. Zero becomes inf, which makes the quotient zero."""
    dtype = compute_dtype(like.dtype)
    if not isinstance(normalizer, Tensor):
        return _zero_to_inf(like.new_full((), checks.number("normalizer", normalizer, 0), dtype=dtype))
    checks.single("normalizer", normalizer, checks.INTEGERS + checks.FLOATS, device=like.device)
    return _zero_to_inf(normalizer.detach().reshape(()).to(dtype))


def _zero_to_inf(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, torch.inf)
