"""Cross entropy as a loss over rows of logits, whether they come whole or from a head's chunks."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.cross_entropy import exp_matmul, fp8_gradient, sharded
from rooftile.ops.cross_entropy.rows import Extras, LossRows, LossTargets, Slopes, allocate_rows
from rooftile.ops.cross_entropy.scoring import fill_gradient, score
from rooftile.ops.head.autograd import chunk_loss
from rooftile.ops.head.form import Form
from rooftile.ops.head.fp8 import GradientCaster
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Upstream
from rooftile.runtime.backends import Backend


class Reduction(NamedTuple):
    kind: Literal["mean", "sum", "none"] = "none"
    z_loss: float = 0.0
    #: A mean's divisors, for the loss and for its z term. A zero is stored as inf, which makes the quotient zero.
    divisor: Tensor | None = None
    z_divisor: Tensor | None = None


@chunk_loss("linear_cross_entropy")
class CrossEntropy(NamedTuple):
    """Cross entropy as a `ChunkLoss`. Its outputs are the loss, the entropies, the z term and the predictions."""

    backend: Backend
    targets: LossTargets
    extras: Extras = Extras()
    reduction: Reduction = Reduction()
    #: Whether the entropies get a gradient.
    differentiable_entropy: bool = False
    #: Whether a head may take the exponential inside its matmul, where the logits are never rounded to 16 bits.
    unrounded: bool = False

    def form(self) -> Form:
        labels, _, options = self.targets
        # Uneven shards are cut into different chunks, so the ranks communicate only once, after the last chunk.
        coupling: Any = "batch" if options.group else "token"
        kept, per_token = (labels != options.ignore_index)[None], self.reduction.kind == "none"
        return Form(kept, coupling, per_token, 1 + self.differentiable_entropy, self.reduction.divisor)

    def allocate(self, like: Tensor, tokens: int) -> LossRows:
        return allocate_rows(like, tokens, self.extras, bool(self.targets.options.group))

    def forward(self, chunk: Chunk) -> LossRows | Tensor:
        targets = self._targets_of(chunk)
        if self.unrounded and exp_matmul.serves(chunk.projection):
            return exp_matmul.project(chunk, targets)
        return (sharded.summarize if targets.options.group else score)(self.backend, chunk.logits, targets, self.extras)

    def finish(self, span: Span, found: LossRows | Tensor) -> LossRows:
        if isinstance(found, LossRows):
            return found
        return sharded.merge(found, self._targets_of(span), self.extras, len(span.projection.weight))

    def backward(self, chunk: Chunk, rows: LossRows, upstream: Upstream) -> Tensor | GradientCaster:
        targets, slopes = self._targets_of(chunk), self.slopes(upstream, rows.entropies)
        if fp8_gradient.serves(chunk.projection, targets, slopes):
            return fp8_gradient.caster(chunk, targets, rows.stats, slopes)
        if not (self.unrounded and exp_matmul.serves(chunk.projection)):
            write_gradient(self.backend, chunk.logits, chunk.logits, targets, rows.stats, slopes)
            return chunk.logits
        if chunk.row_factors is None:
            exp_matmul.project(chunk, targets)
        assert chunk.row_factors is not None
        chunk.row_factors = (chunk.row_factors * slopes.loss).where(targets.labels != targets.options.ignore_index, 0)
        return chunk.projection.workspace(len(chunk.hidden))

    def outputs(self, rows: LossRows) -> tuple[Tensor | None, ...]:
        kind, z_loss, divisor, z_divisor = self.reduction
        loss, penalty = rows.losses if kind == "none" else divided(rows.losses.sum(), divisor), None
        if z_loss:
            penalty = rows.stats[:, :2].sum(1).square() * z_loss
            penalty = penalty if kind == "none" else divided(penalty.sum(), z_divisor)
            loss = loss + penalty
        return loss, rows.entropies, penalty, rows.predictions

    def slopes(self, upstream: Upstream, entropies: Tensor | None) -> Slopes:
        """Turn the outputs' incoming gradients into the gradients of each row's results."""
        (_, z_loss, divisor, z_divisor), (d_loss, d_entropy) = self.reduction, upstream
        entropy = None if d_entropy is None or entropies is None else torch.stack([d_entropy, entropies], 1)
        return Slopes(divided(d_loss, divisor), divided(d_loss, z_divisor) * z_loss if z_loss else None, entropy)

    def _targets_of(self, span: Span) -> LossTargets:
        return LossTargets(span.take(self.targets.labels), *self.targets[1:])


def write_gradient(
    backend: Backend, out: Tensor, logits: Tensor, targets: LossTargets, stats: Tensor, slopes: Slopes
) -> None:
    """Write the logits' gradient to `out`, which may be the logits themselves. A rank's shard may have no classes."""
    if classes := logits.shape[-1]:
        own = sharded.localize(targets, classes)[0] if targets.options.group else targets
        fill_gradient(backend, out, logits, own, stats, slopes)


def divided(x: Tensor, divisor: Tensor | None) -> Tensor:
    return x if divisor is None else x / divisor
