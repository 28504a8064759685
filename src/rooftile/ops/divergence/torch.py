"""The PyTorch back end. It takes a few rows at a time, so that its fp32 temporaries stay small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.picks import transformed
from rooftile.ops.divergence.rows import LARGEST_GAP, DivergenceRows, DivergenceTargets
from rooftile.runtime.tiling import temporary_size


def forward(out: DivergenceRows, student: Tensor, teacher: Tensor, targets: DivergenceTargets) -> None:
    for rows, z, _, t in _blocks(student, teacher, targets, out.losses.dtype):
        stats, kept = out.stats[rows], targets.kept[rows, None]
        if not targets.group:
            stats[:, :4] = torch.cat([*_normalizers(z), *_normalizers(t)], 1)
        z, log_q, log_p = _normalized(z, t, stats)
        own, other = _log_ratios(log_q, log_p, targets)
        centre, hard_log = _mean(log_q, own), torch.zeros_like(z[:, :1])
        losses = targets.shares[0] * centre + targets.shares[1] * _mean(log_p, other)
        if targets.labels is not None:
            hard = z * targets.temperature
            chosen, hard_log = hard.where(_is_label(z, targets.labels[rows]), 0).sum(1, True), hard.logsumexp(1, True)
            losses = (1 - targets.alpha) * losses + targets.alpha * (-chosen if targets.group else hard_log - chosen)
        stats[:, 4:] = torch.cat([centre, hard_log], 1)
        stats.masked_fill_(~kept, 0)
        out.losses[rows] = losses.where(kept, 0)[:, 0]
        out.entropies[rows] = -_mean(log_q, log_q).where(kept, 0)[:, 0]


def backward(
    out: Tensor, student: Tensor, teacher: Tensor, targets: DivergenceTargets, stats: Tensor, upstream: Tensor
) -> None:
    """Write the gradient of the student's logits into `out`, which may be those logits."""
    gradient = out.view(len(targets.kept), out.shape[-1])
    for rows, z, slope, t in _blocks(student, teacher, targets, stats.dtype):
        (z, log_q, log_p), (centre, hard_log) = _normalized(z, t, stats[rows]), stats[rows, 4:].split(1, 1)
        q, (own, _) = log_q.exp(), _log_ratios(log_q, log_p, targets)
        d = q - log_p.exp() if targets.kind == "forward" else targets.shares[0] * (q * (own - centre)).where(q != 0, 0)
        if targets.labels is not None:
            hard = (z * targets.temperature - hard_log).exp() - _is_label(z, targets.labels[rows]).to(z.dtype)
            d = (1 - targets.alpha) * d + targets.alpha * targets.temperature * hard
        d = d * slope * (upstream[rows, None] if upstream.dim() else upstream)
        gradient[rows] = d.where(targets.kept[rows, None], 0)


def _normalizers(z: Tensor) -> tuple[Tensor, Tensor]:
    peak = z.amax(1, keepdim=True)
    return peak, (z - peak).exp().sum(1, keepdim=True).log()


def _normalized(z: Tensor, t: Tensor, stats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the student's logits minus their maximum, and the student's and teacher's log-probabilities."""
    s_peak, s_log, t_peak, t_log = stats[:, :4].split(1, 1)
    z = z - s_peak
    return z, z - s_log, t - t_peak - t_log


def _is_label(z: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(z.shape[1], device=z.device) == labels[:, None]


def _log_ratios(log_q: Tensor, log_p: Tensor, targets: DivergenceTargets) -> tuple[Tensor, Tensor]:
    """Return the student's and the teacher's log-ratios, as `_log_ratios` in `triton.py` explains."""
    gap, zero = log_p - log_q, log_q.new_zeros(())
    if targets.kind in ("forward", "reverse"):
        return (zero, gap) if targets.kind == "forward" else (-gap, zero)
    gap = gap.where(log_p != log_q, 0).clamp(-LARGEST_GAP, LARGEST_GAP)
    if targets.beta is None:
        return -gap.sign() / 2, gap.sign() / 2
    if targets.kind == "near student":
        own = -torch.log1p(targets.beta * gap.expm1())
        return own, own + gap
    other = -torch.log1p((1 - targets.beta) * (-gap).expm1())
    return other - gap, other


def _mean(log_weights: Tensor, values: Tensor) -> Tensor:
    weights = log_weights.exp()
    return (weights * values).where(weights != 0, 0).sum(1, keepdim=True)


def _blocks(
    student: Tensor, teacher: Tensor, targets: DivergenceTargets, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield a slice of rows, the student's transformed logits and their derivatives, and the teacher's logits."""
    count, classes = len(targets.kept), student.shape[-1]
    student, teacher = student.reshape(count, classes), teacher.reshape(count, classes)
    height = max(1, temporary_size(student.device) // classes)
    for top in range(0, count, height):
        rows = slice(top, top + height)
        z, slope = transformed(student[rows].to(dtype), *targets.student)
        yield rows, z, slope, transformed(teacher[rows].to(dtype), *targets.teacher)[0]
