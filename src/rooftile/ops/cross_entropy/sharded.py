"""Cross entropy over one rank's share of the classes.

The back end's forward runs on the shard as if it were everything. The ranks then exchange a few numbers a row, once,
and each works out the same results from them. Backward needs nothing from the others.
"""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import gather
from rooftile.ops.cross_entropy.objective import MASKED, Options, RowOutputs, Upstream, require
from rooftile.runtime import backends

# Class numbers travel as fp32.
_MAX_CLASSES = 2**24


def load(backend: str, options: Options, classes: int, extra: str = "") -> Any:
    """The back end, for whole rows or for this rank's `classes`."""
    kernels = backends.load(__package__, backend)
    return Sharded(kernels, classes, extra) if options.group else kernels


class Sharded:
    """Has a back end's functions. Where the logits come in chunks, `forward` is `summarize` for each, then `merge`."""

    def __init__(self, kernels: Any, classes: int, extra: str) -> None:
        self._kernels, self._classes, self._extra = kernels, classes, extra

    def forward(self, logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options, out: RowOutputs) -> None:
        self.merge([self.summarize(logits, labels, weight, options)], labels, weight, options, out)

    def summarize(self, logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options) -> Tensor:
        """A column for each number that `merge` takes from this rank, in its order."""
        local, here = self._localize(labels, options)
        rows = self._run(logits, local, None, options._replace(label_smoothing=0.0), self._extra)
        columns = [*rows.stats.unbind(1), rows.losses, here]
        if weight is not None:
            columns.append(weight[local.clamp_min(0)] if self._classes else here)
        if options.label_smoothing:
            uniform = self._run(logits, local, weight, options._replace(label_smoothing=1.0), "")
            columns.append(uniform.losses * self._classes)
        predictions, entropies = rows.extras() if len(labels) else (None, None)
        if "entropy" in self._extra:
            columns.append(here if entropies is None else entropies)
        if "predictions" in self._extra:
            best, top = labels, torch.full_like(rows.losses, -torch.inf)
            if predictions is not None and self._classes:
                best = predictions.long().clamp_min(0)
                top = logits.gather(-1, best.view(*logits.shape[:-1], 1)).view(-1).to(top.dtype) * options.logit_scale
            columns += top, best + options.vocab_start
        return torch.stack([column.to(rows.stats.dtype) for column in columns], 1)

    def merge(
        self, summaries: list[Tensor], labels: Tensor, weight: Tensor | None, options: Options, out: RowOutputs
    ) -> None:
        """Fill `out`. Its statistics get the factors of the label's term, the softmax and the smoothing in backward."""
        if not len(labels):
            return
        header = summaries[0].new_zeros((1, summaries[0].shape[1]))
        mass: Any = self._classes if weight is None else weight.sum()
        for column, value in enumerate([options.vocab_start, self._classes, mass]):
            header[:, column].fill_(value)
        gathered = gather(torch.cat([header, *summaries]), options.group)
        # By their first classes, so that ties go to the lowest. An empty shard precedes one with the same start.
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
        each, here = (smoothing / classes).expand(peak.shape), self._localize(labels, options)[1].to(peak.dtype)
        stats = peak, log_total, label_weight * here, label_weight + each * weights.sum(), each
        out.losses.copy_(loss.where(kept, 0))
        out.stats.copy_(torch.stack(stats, 1).where(kept[:, None], 0))
        predictions, entropies = out.extras()
        if entropies is not None:
            terms = log_shares.exp() * (rest.pop(0) - log_shares)
            entropies.copy_(terms.where(log_shares != -torch.inf, 0).sum(0).where(kept, 0))
        if predictions is not None:
            predictions.copy_(rest[1].gather(0, rest[0].argmax(0, keepdim=True))[0].where(kept, -1))

    def backward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options, stats: Tensor,
        upstream: Upstream, out: Tensor,
    ) -> None:  # fmt: skip
        if self._classes:
            local = self._localize(labels, options)[0]
            self._kernels.backward(logits, local, weight, options._replace(ignore_index=MASKED), stats, upstream, out)

    def _localize(self, labels: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """Labels within this shard, of which the first class stands in for other ranks', and which are its own."""
        local, kept = labels - options.vocab_start, labels != options.ignore_index
        here = kept & (local >= 0) & (local < self._classes)
        return local.where(here, 0).where(kept, MASKED), here

    def _run(self, logits: Tensor, labels: Tensor, weight: Tensor | None, options: Options, extra: str) -> RowOutputs:
        rows = RowOutputs.allocate(logits, len(labels), extra)
        if self._classes:
            self._kernels.forward(logits, labels, weight, options._replace(ignore_index=MASKED), rows)
        else:
            for x, value in zip(rows, [0, -torch.inf, 0], strict=True):
                x.fill_(value)
        return rows
