"""The PyTorch back end. It takes a few rows at a time, so that its fp32 temporaries stay small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.rows import LossRows, LossTargets, Slopes, check_labels
from rooftile.runtime.tiling import temporary_size

# A finite stand-in for log(0), so that p * log(p) is 0 and not NaN.
_LOG_ZERO = -1e4


def forward(out: LossRows, logits: Tensor, targets: LossTargets) -> None:
    check_labels(targets, logits.shape[-1])
    (labels, weight, options), (_, _, entropies, predictions) = targets, out
    smoothing = options.label_smoothing
    for span, x in _blocks(logits):
        kept = labels[span] != options.ignore_index
        label = labels[span].where(kept, 0)
        z = x.to(out.stats.dtype) * options.logit_scale
        if predictions is not None:
            predictions[span] = z.argmax(1)
        if options.softcap is not None:
            z.div_(options.softcap).tanh_().mul_(options.softcap)
        peak = z.amax(1).clamp_min(torch.finfo(z.dtype).min)
        log_total = z.sub_(peak[:, None]).exp().sum(1).log()
        if entropies is not None:
            log_p = (z - log_total[:, None]).clamp_min_(_LOG_ZERO)
            entropies[span] = log_p.exp().mul_(log_p).sum(1).neg_().where(kept, 0)
        loss = (1 - smoothing) * (log_total - z.gather(1, label[:, None])[:, 0])
        if weight is not None:
            loss *= weight[label]
        if smoothing:
            surprise = log_total[:, None] - z
            loss += smoothing * (surprise if weight is None else surprise.mul_(weight)).mean(1)
        out.losses[span] = loss.where(kept, 0)
        out.stats[span] = torch.stack([peak, log_total], 1).where(kept[:, None], 0)


def backward(out: Tensor, logits: Tensor, targets: LossTargets, stats: Tensor, slopes: Slopes) -> None:
    labels, weight, options = targets
    smoothing, classes = options.label_smoothing, logits.shape[-1]
    w = stats.new_ones(classes) if weight is None else weight
    kept = labels != options.ignore_index
    labels = labels.where(kept, 0)
    d_loss = slopes.loss.expand(labels.shape) * options.logit_scale
    d_label = d_loss * (1 - smoothing) * w[labels]
    d_lse = d_label + d_loss * smoothing * w.mean()
    d_each = d_loss * (smoothing / classes)
    if options.group:
        d_label, d_lse, d_each = (d_loss[:, None] * stats[:, 2:]).unbind(1)
    if slopes.square is not None:
        d_lse += slopes.square * stats[:, :2].sum(1) * (2 * options.logit_scale)
    for span, x in _blocks(logits):
        z = x.to(stats.dtype) * options.logit_scale
        if options.softcap is not None:
            slope = 1 - z.div_(options.softcap).tanh_().square()
            z.mul_(options.softcap)
        log_p, factor = z.sub_(stats[span, :1]).sub_(stats[span, 1:2]), d_lse[span, None]
        if slopes.entropy is not None:
            d_entropy, entropy = slopes.entropy[span].split(1, 1)
            factor = log_p.clamp_min(_LOG_ZERO).add_(entropy).mul_(-options.logit_scale * d_entropy).add_(factor)
        grad = log_p.exp_().mul_(factor)
        label = labels[span, None]
        grad.scatter_(1, label, grad.gather(1, label) - d_label[span, None])
        if smoothing:
            grad.addcmul_(d_each[span, None], w, value=-1)
        if options.softcap is not None:
            grad *= slope
        out.view(-1, classes)[span] = grad.masked_fill_(~kept[span, None], 0)


def _blocks(x: Tensor, first: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Yield 2-D views that cover x's rows in order, each after the slice of rows that it holds."""
    if x.dim() > 2 and not x.is_contiguous():
        for index, part in enumerate(x):
            yield from _blocks(part, first + index * part.shape[:-1].numel())
        return
    x = x.view(x.shape[:-1].numel(), x.shape[-1])
    step = max(1, temporary_size(x.device) // max(1, x.shape[1]))
    for start in range(0, len(x), step):
        block = x[start : start + step]
        yield slice(first + start, first + start + len(block)), block
