"""The log-probabilities of several classes for each token, from a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.picks import Picks, picks
from rooftile.ops.head import autograd as head
from rooftile.ops.head.form import Form
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Upstream
from rooftile.ops.logprobs.statistics import Figures, Statistics
from rooftile.runtime import records


def logprobs_of(ids: Tensor, statistics: Statistics, layer: Layer, settings: Settings) -> tuple[Any, ...]:
    """Return the outputs of `statistics`, with the log-probabilities of `ids` in place of its losses.

    `ids` is (tokens, count), and must include each token's label. Ids may repeat. A negative id's result is undefined.
    """
    ordered = ids.sort(1).values
    repeats = torch.zeros_like(ordered, dtype=torch.bool)
    repeats[:, 1:] = ordered[:, 1:] == ordered[:, :-1]
    logprobs, *others = head.apply(_Picked(statistics, picks(ordered.masked_fill(repeats, -1))), layer, settings)
    # Gathering repeated ids from one entry sums their gradients in fp32, before rounding to the logits' dtype.
    return logprobs.gather(1, torch.searchsorted(ordered, ids)), *others


_Rows = tuple[Tensor, Figures]


@head.chunk_loss("linear_picked_logprobs")
class _Picked(NamedTuple):
    statistics: Statistics
    picked: Picks

    def form(self) -> Form:
        return self.statistics.form()._replace(several=True)

    def allocate(self, like: Tensor, tokens: int) -> _Rows:
        figures = self.statistics.allocate(like, tokens)
        return figures[0].losses.new_empty((tokens, self.picked.ids.shape[1])), figures

    def forward(self, chunk: Chunk) -> _Rows:
        figures = self.statistics.finish(chunk, self.statistics.forward(chunk))
        peak, log_total = figures[0].stats.split(1, 1)
        return self._read(chunk)[1] - peak - log_total, figures

    def finish(self, span: Span, found: _Rows) -> _Rows:
        return found

    def backward(self, chunk: Chunk, rows: _Rows, upstream: Upstream) -> Tensor:
        """Write a cross entropy's gradient for all classes, and then overwrite it at the picked classes."""
        (log_p, figures), (picked, _, slope) = rows, self._read(chunk)
        own = upstream.first.where(picked.real, 0)
        through_total = -own.sum(1)
        gradient = self.statistics.backward(chunk, figures, Upstream(through_total, upstream.second))
        assert isinstance(gradient, Tensor)
        factor, entropies = through_total[:, None], figures[0].entropies
        if upstream.second is not None and entropies is not None:
            factor = factor - upstream.second[:, None] * (log_p + entropies[:, None])
        picked.write(gradient, slope * (own + (log_p.exp() * factor).where(log_p != -torch.inf, 0)))
        return gradient

    def outputs(self, rows: _Rows) -> tuple[Tensor | None, ...]:
        return rows[0], *self.statistics.outputs(rows[1])[1:]

    def _read(self, chunk: Chunk) -> tuple[Picks, Tensor, Tensor]:
        picked, options = records.map_tensors(chunk.take, self.picked), self.statistics.surprise.targets.options
        return picked, *picked.read(chunk.logits, options.logit_scale, options.softcap)
