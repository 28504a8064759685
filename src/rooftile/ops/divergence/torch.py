"""The PyTorch back end. It takes a few rows at a time, so that its fp32 temporaries stay small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rooftile.ops.divergence.rows import LARGEST_GAP, Rows, Targets, Transform
from rooftile.runtime.tiling import temporary_size


def forward(out: Rows, student: Tensor, teacher: Tensor, targets: Targets) -> None:
    """It leaves no stats, since backward has whole rows at hand."""
    targets.check_labels(student.shape[-1])
    out.stats.zero_()
    for rows, z, log_q, log_p in _blocks(student, teacher, targets, out.losses.dtype):
        own, other = _log_ratios(log_q, log_p, targets)
        losses = targets.shares[0] * _mean(log_q, own) + targets.shares[1] * _mean(log_p, other)
        if targets.labels is not None:
            chosen = (z * targets.temperature).log_softmax(1).gather(1, targets.labels[rows, None])
            losses = (1 - targets.alpha) * losses - targets.alpha * chosen
        out.losses[rows] = losses[:, 0].where(targets.kept[rows], 0)
        out.entropies[rows] = -_mean(log_q, log_q)[:, 0].where(targets.kept[rows], 0)


def backward(out: Tensor, student: Tensor, teacher: Tensor, targets: Targets, stats: Tensor, upstream: Tensor) -> None:
    """`out` may be the student's logits themselves."""
    (scale, cap), gradient = targets.student, out.view(len(targets.kept), out.shape[-1])
    for rows, z, log_q, log_p in _blocks(student, teacher, targets, stats.dtype):
        q, (own, _) = log_q.exp(), _log_ratios(log_q, log_p, targets)
        if targets.kind == "forward":
            d = q - log_p.exp()
        else:
            d = targets.shares[0] * (q * (own - _mean(log_q, own))).where(q != 0, 0)
        if targets.labels is not None:
            labels = targets.labels[rows, None]
            hard = (z * targets.temperature).softmax(1).scatter_add(1, labels, z.new_full(labels.shape, -1))
            d = (1 - targets.alpha) * d + targets.alpha * targets.temperature * hard
        if cap is not None:
            d = d * (1 - (z / cap).square())
        d = d * scale * (upstream[rows, None] if upstream.dim() else upstream)
        gradient[rows] = d.where(targets.kept[rows, None], 0)


def _log_ratios(log_q: Tensor, log_p: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Of the student and of the teacher, to what each is compared with. The Triton kernel says why they are so."""
    gap, zero = log_p - log_q, log_q.new_zeros(())
    if targets.kind in ("forward", "reverse"):
        return (zero, gap) if targets.kind == "forward" else (-gap, zero)
    gap = gap.where(log_p != log_q, 0).clamp(-LARGEST_GAP, LARGEST_GAP)
    if targets.kind == "near student":
        own = -torch.log1p(targets.beta * gap.expm1())
        return own, own + gap
    other = -torch.log1p((1 - targets.beta) * (-gap).expm1())
    return other - gap, other


def _mean(log_weights: Tensor, values: Tensor) -> Tensor:
    weights = log_weights.exp()
    return (weights * values).where(weights != 0, 0).sum(1, keepdim=True)


def _blocks(
    student: Tensor, teacher: Tensor, targets: Targets, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some rows, their student's transformed logits, and both sides' log-probabilities."""
    count, classes = len(targets.kept), student.shape[-1]
    student, teacher = student.reshape(count, classes), teacher.reshape(count, classes)
    height = max(1, temporary_size(student.device) // classes)
    for top in range(0, count, height):
        rows = slice(top, top + height)
        z = _transformed(student[rows].to(dtype), targets.student)
        yield rows, z, z.log_softmax(1), _transformed(teacher[rows].to(dtype), targets.teacher).log_softmax(1)


def _transformed(logits: Tensor, transform: Transform) -> Tensor:
    scale, cap = transform
    return logits * scale if cap is None else cap * torch.tanh(logits * (scale / cap))
