"""A fused head's work on each chunk: its rows' losses, and from their upstream its share of the gradients."""

from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from rooftile.ops.cross_entropy import sharded
from rooftile.ops.cross_entropy.objective import Options, RowOutputs, Upstream, check_labels
from rooftile.ops.head import Head
from rooftile.runtime import backends


class Pass:
    """Cross entropy over a `Head`. With `plain`, the back end may take the exponential inside its matmul."""

    def __init__(
        self,
        layer: Head,
        labels: Tensor,
        weight: Tensor | None,
        options: Options,
        extra: str,
        plain: bool,
        backend: str,
    ) -> None:
        self.layer, self._weight, self._options, self._extra = layer, weight, options, extra
        self._kernels = sharded.load(backend, options, len(layer.weight), extra)
        if not options.group:
            check_labels(labels, len(layer.weight), options.ignore_index, self._kernels.asserts(labels.device))
        fused = plain and layer.bias is None
        self._project = self._kernels.fused_head(layer.input, layer.weight, options) if fused else None
        self._labels = layer.gather(labels)
        #: For the visited tokens.
        self.rows = RowOutputs.allocate(layer.input, layer.tokens, extra, options.group)
        self._summaries: list[Tensor] = []
        # The chunk that the workspace holds, its hidden states, and its row factors if it was projected.
        self._held: tuple[slice, Tensor, Tensor | None] | None = None

    def forward(self, spans: Sequence[slice]) -> None:
        """Fill `rows`. The last chunk stays in the workspace. A sharded vocabulary takes all spans at once."""
        for span in spans:
            self._load(span, first=True, keep=any(self.layer.needs) and span is spans[-1])
        if self._options.group:
            self._kernels.merge(self._summaries, self._labels, self._weight, self._options, self.rows)

    def backward(self, spans: Sequence[slice], upstream: Upstream) -> None:
        """Accumulate adjacent chunks that have had their `forward`. `upstream` is for their rows alone."""
        for span in reversed(spans):
            if self._held is None or self._held[0] != span:
                self._load(span, first=False, keep=True)
            self._accumulate(upstream.map(itemgetter(slice(span.start - spans[0].start, span.stop - spans[0].start))))

    def results(self) -> RowOutputs:
        """`rows`, for all tokens."""
        (losses, stats, extra), scatter = self.rows, self.layer.scatter
        extra = scatter(extra, -1 if self._extra == "predictions" else 0) if self._extra else extra.clone()
        return RowOutputs(scatter(losses, 0), scatter(stats, 0), extra)

    def _load(self, span: slice, first: bool, keep: bool) -> None:
        layer, out = self.layer, RowOutputs(*(x[span] for x in self.rows))
        hidden, labels, factors = layer.hidden(span), self._labels[span], None
        if self._project is not None:
            grad = layer.workspace(hidden) if keep else None
            factors = self._project(hidden, layer.weight, labels, self._weight, self._options, out, grad)
        else:
            logits = layer.logits(hidden)
            if first and self._options.group:
                self._summaries.append(self._kernels.summarize(logits, labels, self._weight, self._options))
            elif first:
                self._kernels.forward(logits, labels, self._weight, self._options, out)
        self._held = (span, hidden, factors) if keep else None

    def _accumulate(self, upstream: Upstream) -> None:
        assert self._held is not None
        (span, hidden, factors), self._held = self._held, None
        grad, labels, options = self.layer.workspace(hidden), self._labels[span], self._options
        if factors is None:
            self._kernels.backward(grad, labels, self._weight, options, self.rows.stats[span], upstream, grad)
        else:
            factors = (factors * upstream.loss).where(labels != options.ignore_index, 0)
        self.layer.accumulate(span, hidden, grad, factors)


def scale_formed(gradients: Sequence[Tensor], needs: list[bool], factor: Tensor, backend: str) -> tuple[Tensor, ...]:
    """Multiply gradients that forward formed by a scalar, or the input's by a column. Eager mode does it in place."""
    if torch.compiler.is_compiling():
        pairs = zip(gradients, needs, strict=True)
        return tuple((g.to(factor.dtype) * factor).to(g.dtype) if need else g for g, need in pairs)
    if factor.dim():
        gradients[0].mul_(factor)
    else:
        for gradient in gradients:
            backends.load(__package__, backend).scale(gradient, factor)
    return tuple(gradients)
