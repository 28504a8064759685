"""Checks the arguments that `divergence` and `linear_divergence` share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.ops.cross_entropy.arguments import check_classes, checked_normalizer
from rooftile.ops.divergence.rows import DivergenceTargets, Transform
from rooftile.ops.logprobs.op import transforms
from rooftile.runtime import checks

#: Passing this as `beta` makes the loss the total variation distance.
DISTANCE: Any = "distance"


class Mixture(NamedTuple):
    """The options that define the loss, before they are checked."""

    beta: float
    temperature: float
    labels: Tensor | None
    alpha: float | None
    ignore_index: int
    #: The student's logit scale and softcap, and the teacher's.
    student: tuple[float, float | None]
    teacher: tuple[float, float | None]


def checked_targets(
    student: Tensor, classes: tuple[int, int], mask: Tensor | None, mixture: Mixture, shard: Shard
) -> DivergenceTargets:
    """Check the loss's options, and return them as the kernels take them.

    `student` is the student's logits or hidden states. `classes` has the student's and the teacher's vocabulary sizes.
    """
    (beta, temperature, labels, alpha, ignore_index), shape, device = mixture[:5], student.shape[:-1], student.device
    if classes[0] != classes[1]:
        raise ValueError(f"the student has {classes[0]} classes and the teacher {classes[1]}: they need one vocabulary")
    check_classes(classes[0], sharded=bool(shard.group))
    mask, labels = shard.locals(mask=mask, labels=labels)
    if mask is not None:
        checks.tensor("mask", mask, checks.MASKS, shape=shape, device=device)
    kept = student.new_ones(shape.numel(), dtype=torch.bool) if mask is None else (mask != 0).reshape(-1).contiguous()
    if labels is None and alpha:
        raise ValueError("alpha needs labels")
    alpha = 0.0 if labels is None else checks.number("alpha", 0.5 if alpha is None else alpha, 0, 1)
    sides = (("student_", mixture.student), ("teacher_", mixture.teacher))
    options = [transforms(ignore_index, scale, cap, temperature, side) for side, (scale, cap) in sides]
    if labels is not None:
        checks.tensor("labels", labels, checks.INTEGERS, shape=shape, device=device)
        kept = kept & (labels.long().reshape(-1) != ignore_index)
        labels = labels.long().reshape(-1).where(kept, 0).contiguous()
    of_student, of_teacher = [Transform(x.logit_scale, x.softcap) for x in options]
    share = None if beta == DISTANCE else checks.number("beta", beta, 0, 1)
    return DivergenceTargets(
        kept, labels if alpha else None, of_student, of_teacher, share, float(temperature), alpha, *shard[:2]
    )


def require_same_shard(student: Shard, teacher: Shard) -> None:
    if student != teacher:
        raise ValueError("the student's and the teacher's classes must be sharded alike: redistribute one of them")


def checked_divisor(like: Tensor, kept: Tensor, reduction: str, normalizer: float | Tensor | None) -> Tensor | None:
    checks.one_of("reduction", reduction, ("mean", "sum", "none"))
    if normalizer is None:
        return kept.sum().clamp_min(1) if reduction == "mean" else None
    return checked_normalizer(normalizer, reduction, like)
