"""The divergence's forward and backward over logits, on any back end, for a whole or sharded vocabulary."""

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import gather
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import rows as cross_entropy
from rooftile.ops.cross_entropy.scoring import score as score_labels
from rooftile.ops.divergence import launches
from rooftile.ops.divergence import torch as in_pytorch
from rooftile.ops.divergence.rows import DivergenceRows, DivergenceTargets, Transform, allocate_rows
from rooftile.runtime.backends import Backend
from rooftile.runtime.checks import require

_fill_rows = dispatch.DIVERGENCE.filler(launches.forward, in_pytorch.forward)
_fill_gradient = dispatch.DIVERGENCE.filler(launches.backward, in_pytorch.backward)


def score(backend: Backend, student: Tensor, teacher: Tensor, targets: DivergenceTargets) -> DivergenceRows:
    targets.check_labels(student.shape[-1])
    rows = allocate_rows(student, len(targets.kept))
    if targets.group:
        return _score_shard(backend, rows, student, teacher, targets)
    _fill_rows(backend, rows, student, teacher, targets)
    return rows


def write_gradient(
    backend: Backend,
    out: Tensor,
    student: Tensor,
    teacher: Tensor,
    targets: DivergenceTargets,
    stats: Tensor,
    upstream: Tensor,
) -> None:
    """Write the gradient of the student's logits into `out`, which may be those logits. No collective is needed."""
    if student.shape[-1]:
        _fill_gradient(backend, out, student, teacher, _localized(targets), stats, upstream)


def normalizers(backend: Backend, logits: Tensor, kept: Tensor, transform: Transform) -> Tensor:
    """Return (rows, 2): each row's largest logit and log(sum(exp(logit - largest))), or zeros where `kept` is False."""
    if not logits.shape[-1]:
        return allocate_rows(logits, len(kept)).stats[:, :2].fill_(-torch.inf)
    targets = cross_entropy.LossTargets(kept.long() - 1, None, cross_entropy.LossOptions(-1, 0.0, *transform))
    return score_labels(backend, logits, targets, cross_entropy.Extras()).stats


def _score_shard(
    backend: Backend, rows: DivergenceRows, student: Tensor, teacher: Tensor, targets: DivergenceTargets
) -> DivergenceRows:
    """Score a sharded vocabulary with two all-gathers: one for both softmaxes' normalisers, and one for the sums."""
    kept, local, classes = targets.kept, _localized(targets), student.shape[-1]
    sides = [normalizers(backend, x, kept, how) for x, how in ((student, targets.student), (teacher, targets.teacher))]
    peaks, logs = gather(torch.stack([x.to(rows.stats.dtype) for x in sides], 1), targets.group).unbind(3)
    peak = peaks.amax(0)
    rows.stats[:, :4] = torch.stack([peak, (peaks - peak + logs).logsumexp(0)], 2).flatten(1)
    if classes:
        _fill_rows(backend, rows, student, teacher, local)
    owned = torch.zeros_like(kept) if local.labels is None else (local.labels >= 0) & (local.labels < classes)
    own = torch.stack([rows.losses, rows.entropies, rows.stats[:, 4], owned, rows.stats[:, 5]], 1)
    if not classes:
        own[:, :4], own[:, 4] = 0, -torch.inf
    found = gather(own, targets.group)
    (losses, entropies, centre, owners), hard_log = found[..., :4].sum(0).unbind(1), found[..., 4].logsumexp(0)
    if targets.labels is not None:
        require((owners == 1) | ~kept, IndexError, "each label must belong to exactly one rank: check vocab_start")
        losses = losses + targets.alpha * hard_log
    stats = torch.cat([rows.stats[:, :4], centre[:, None], hard_log[:, None]], 1)
    return DivergenceRows(losses.where(kept, 0), entropies.where(kept, 0), stats.where(kept[:, None], 0))


def _localized(targets: DivergenceTargets) -> DivergenceTargets:
    if targets.labels is None or not targets.vocab_start:
        return targets
    return targets._replace(labels=targets.labels - targets.vocab_start)
