"""Cross entropy over one rank's share of the classes.

The back end's forward runs on the shard as if it were the whole vocabulary. The ranks then exchange a few numbers per
row, once, and each computes the same results from them. Backward needs no communication.
"""

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import gather
from rooftile.ops.cross_entropy.rows import MASKED, Extras, LossRows, LossTargets, allocate_rows
from rooftile.ops.cross_entropy.scoring import score
from rooftile.runtime.backends import Backend
from rooftile.runtime.checks import require

# Class indices are exchanged as fp32, which is exact up to this.
_MAX_CLASSES = 2**24


def localize(targets: LossTargets, classes: int) -> tuple[LossTargets, Tensor]:
    """Return the targets relative to this shard, and a mask of the labels in it. Other ranks' labels become class 0."""
    labels, weight, options = targets
    local, kept = labels - options.vocab_start, labels != options.ignore_index
    here = kept & (local >= 0) & (local < classes)
    return LossTargets(local.where(here, 0).where(kept, MASKED), weight, options._replace(ignore_index=MASKED)), here


def summarize(backend: Backend, logits: Tensor, targets: LossTargets, extras: Extras) -> Tensor:
    """Score this rank's shard, and return the per-row numbers that `merge` reads, as columns in that order."""
    classes = logits.shape[-1]
    (local, weight, options), here = localize(targets, classes)

    def run(weight: Tensor | None, smoothing: float, extras: Extras) -> LossRows:
        if classes:
            return score(
                backend, logits, LossTargets(local, weight, options._replace(label_smoothing=smoothing)), extras
            )
        zeros = allocate_rows(logits, len(local), Extras()).losses.zero_()
        return LossRows(zeros, zeros.new_full((len(local), 2), -torch.inf), zeros, None)

    rows = run(None, 0.0, extras)
    columns = [*rows.stats.unbind(1), rows.losses, here]
    if weight is not None:
        columns.append(weight[local.clamp_min(0)] if classes else here)
    if options.label_smoothing:
        columns.append(run(weight, 1.0, Extras()).losses * classes)
    if extras.entropies and rows.entropies is not None:
        columns.append(rows.entropies)
    if extras.predictions:
        best, top = local, torch.full_like(rows.losses, -torch.inf)
        if rows.predictions is not None:
            best = rows.predictions.clamp_min(0)
            top = logits.gather(-1, best.view(*logits.shape[:-1], 1)).view(-1).to(top.dtype) * options.logit_scale
        columns += top, best + options.vocab_start
    return torch.stack([column.to(rows.stats.dtype) for column in columns], 1)


def merge(summary: Tensor, targets: LossTargets, extras: Extras, own_classes: int) -> LossRows:
    """Gather every rank's summary, and return each row's results over the whole vocabulary.

    For backward, the statistics also hold the factors of the label's term, the softmax and the smoothing.
    """
    labels, weight, options = targets
    if not len(labels):
        return allocate_rows(summary, 0, extras, sharded=True)
    header = summary.new_zeros((1, summary.shape[1]))
    mass: float | Tensor = own_classes if weight is None else weight.sum()
    for column, value in enumerate([options.vocab_start, own_classes, mass]):
        header[:, column].fill_(value)
    gathered = gather(torch.cat([header, summary]), options.group)
    # Sort the shards by first class, so that ties go to the lowest. An empty shard precedes one with the same start.
    gathered = gathered[(gathered[:, 0, 0].long() * 2 + (gathered[:, 0, 1] > 0)).argsort(stable=True)]
    starts, sizes, weights = gathered[:, :1, :3].unbind(2)
    peaks, log_totals, losses, owns, *rest = gathered[:, 1:].unbind(2)
    kept, owns, classes, smoothing = labels != options.ignore_index, owns > 0, sizes.sum(), options.label_smoothing
    adjoin = (starts == sizes.cumsum(0) - sizes).all() & (classes <= _MAX_CLASSES)
    require(adjoin, ValueError, "the ranks' classes must adjoin from 0, up to 2^24: uneven shards need vocab_start")
    require(owns.any(0) == kept, IndexError, "target must be in [0, the classes of all ranks) or be ignored")

    peak = peaks.amax(0)
    log_shares = peaks - peak + log_totals
    log_total = log_shares.logsumexp(0)
    log_shares -= log_total
    label_weight = 1 - smoothing if weight is None else (1 - smoothing) * rest.pop(0).where(owns, 0).sum(0)
    loss = label_weight * (losses - log_shares).where(owns, 0).sum(0)
    if smoothing:
        loss += smoothing * (rest.pop(0) - weights * log_shares).where(sizes > 0, 0).sum(0) / classes
    each, here = (smoothing / classes).expand(peak.shape), localize(targets, own_classes)[1].to(peak.dtype)
    stats = torch.stack([peak, log_total, label_weight * here, label_weight + each * weights.sum(), each], 1)
    entropies, predictions = None, None
    if extras.entropies:
        terms = log_shares.exp() * (rest.pop(0) - log_shares)
        entropies = terms.where(log_shares != -torch.inf, 0).sum(0).where(kept, 0)
    if extras.predictions:
        predictions = rest[1].gather(0, rest[0].argmax(0, keepdim=True))[0].long()
    return LossRows(loss.where(kept, 0), stats.where(kept[:, None], 0), entropies, predictions)
