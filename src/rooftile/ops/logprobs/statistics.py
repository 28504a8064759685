"""Two statistics that trainers log beside log-probabilities. Each is one more cross entropy over the same logits."""

from typing import Any, NamedTuple

from torch import Tensor

from rooftile.ops.cross_entropy.loss import CrossEntropy
from rooftile.ops.cross_entropy.rows import LossRows, LossTargets
from rooftile.ops.head.autograd import chunk_loss
from rooftile.ops.head.form import Form
from rooftile.ops.head.fp8 import GradientCaster
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Upstream

#: Cross entropy's per-token results, then `mean_logits` and `log_sum_sq_probs`, each None unless requested.
Figures = tuple[LossRows, Tensor | None, Tensor | None]


@chunk_loss("linear_token_statistics")
class Statistics(NamedTuple):
    """A loss for the fused head that outputs the losses, the entropies, the two statistics and the predictions."""

    surprise: CrossEntropy
    mean_logits: bool = False
    log_sum_sq_probs: bool = False

    def passes(self) -> list[CrossEntropy]:
        """Return the main cross entropy, followed by one more for each requested statistic."""
        labels, _, options = self.surprise.targets
        smoothed = options._replace(label_smoothing=1.0)
        doubled = options._replace(logit_scale=2 * options.logit_scale, softcap=options.softcap and 2 * options.softcap)
        changed = [x for x, wanted in zip((smoothed, doubled), self[1:], strict=True) if wanted]
        return [self.surprise, *[CrossEntropy(self.surprise.backend, LossTargets(labels, None, x)) for x in changed]]

    def figures(self, found: list[LossRows]) -> Figures:
        """Compute the statistics from the results of `passes`. An ignored token gets zeros."""
        rows, mean, log_sum_sq = found[0], None, None
        if self.mean_logits:
            # With full smoothing, the loss is the logsumexp less the mean logit.
            mean = rows.stats[:, :2].sum(1) - found[1].losses
        if self.log_sum_sq_probs:
            log_sum_sq = (found[-1].stats[:, :2] - 2 * rows.stats[:, :2]).sum(1)
        return rows, mean, log_sum_sq

    def form(self) -> Form:
        return self.surprise.form()

    def allocate(self, like: Tensor, tokens: int) -> Figures:
        rows = self.surprise.allocate(like, tokens)
        mean, log_sum_sq = (rows.losses.new_empty(tokens) if wanted else None for wanted in self[1:])
        return rows, mean, log_sum_sq

    def forward(self, chunk: Chunk) -> tuple[Any, ...]:
        return tuple([loss.forward(chunk) for loss in self.passes()])

    def finish(self, span: Span, found: tuple[Any, ...]) -> Figures:
        return self.figures([loss.finish(span, own) for loss, own in zip(self.passes(), found, strict=True)])

    def backward(self, chunk: Chunk, rows: Figures, upstream: Upstream) -> Tensor | GradientCaster:
        return self.surprise.backward(chunk, rows[0], upstream)

    def outputs(self, rows: Figures) -> tuple[Tensor | None, ...]:
        return rows[0].losses, rows[0].entropies, *rows[1:], rows[0].predictions
