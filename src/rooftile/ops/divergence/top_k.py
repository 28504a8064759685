"""The divergence from a teacher that is known only by its top-k log-probabilities.

For both student and teacher, all other classes are merged into one, called the rest. The divergence's kernels then
compare these k + 1 log-probabilities, and cross entropy's kernels spread the rest's gradient over its classes.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rooftile.ops.cross_entropy import rows as cross_entropy
from rooftile.ops.cross_entropy.loss import divided
from rooftile.ops.cross_entropy.picks import Picks, picks, transformed
from rooftile.ops.cross_entropy.scoring import fill_gradient, score
from rooftile.ops.divergence import scoring
from rooftile.ops.divergence.rows import DivergenceTargets, Transform, allocate_rows
from rooftile.ops.head.autograd import chunk_loss
from rooftile.ops.head.form import Form
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Upstream
from rooftile.runtime import checks, library, records
from rooftile.runtime.backends import Backend

_AS_GIVEN = Transform(1.0, None)
# The rest gets at least this probability, since a smaller one is lost in the rounding of the teacher's top k.
_LEAST_REST = 2.0**-23


def checked(top_k: Any, student: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Check `teacher_top_k`, and return its log-probabilities and ids as (tokens, k) matrices."""
    if not isinstance(top_k, tuple | list) or len(top_k) != 2:
        raise TypeError("teacher_top_k must be (logprobs, ids)")
    logprobs, ids = top_k
    checks.tensor("teacher_top_k's logprobs", logprobs, min_dims=1, device=student.device)
    tokens, count = student.shape[:-1], logprobs.shape[-1]
    checks.tensor("teacher_top_k's logprobs", logprobs, shape=(*tokens, count))
    checks.tensor("teacher_top_k's ids", ids, checks.INTEGERS, shape=logprobs.shape, device=student.device)
    if not 0 < count < classes:
        raise ValueError(f"teacher_top_k must have from 1 to {classes - 1} classes for each token, got {count}")
    return logprobs.detach().reshape(-1, count).to(library.compute_dtype(student.dtype)), ids.long().reshape(-1, count)


class _Rows(NamedTuple):
    losses: Tensor
    entropies: Tensor
    #: `stats` belongs to the divergence over the k + 1 classes. `rest` has the softmax normalisers of the classes
    #: outside the top k, and `hard` those of all classes at temperature 1.
    stats: Tensor
    rest: Tensor
    hard: Tensor


@chunk_loss("linear_top_k_divergence")
class TopK(NamedTuple):
    """The top-k divergence as a loss for the fused head. Its outputs are the loss and the student's entropies."""

    backend: Backend
    logprobs: Tensor
    ids: Tensor
    targets: DivergenceTargets
    per_token: bool
    divisor: Tensor | None
    with_entropy: bool

    def form(self) -> Form:
        # The gradient of the labels' cross entropy needs a buffer of its own.
        beside = 0 if self.targets.labels is None else 4
        return Form(self.targets.kept[None], "token", self.per_token, 1, self.divisor, beside)

    def allocate(self, like: Tensor, tokens: int) -> _Rows:
        rows = allocate_rows(like, tokens)
        return _Rows(*rows, rows.stats.new_empty((tokens, 2)), rows.stats.new_empty((tokens, 2)))

    def forward(self, chunk: Chunk) -> _Rows:
        targets, logits = records.map_tensors(chunk.take, self.targets), chunk.logits
        picked = self._picked(chunk, targets.kept)
        _check(picked, chunk.take(self.logprobs), targets.kept, logits.shape[1])
        picked = picked._replace(ids=picked.ids.clamp_max(logits.shape[1] - 1))
        rest = _normalizers_without(self.backend, logits, picked, targets)
        found = scoring.score(self.backend, *self._few(chunk, picked, rest, targets))
        losses, entropies, hard = found.losses, torch.zeros_like(found.losses), torch.zeros_like(rest)
        if self.with_entropy:
            soft = cross_entropy.LossOptions(-1, 0.0, *targets.student)
            over_all = cross_entropy.LossTargets(targets.kept.long() - 1, None, soft)
            entropies = cast(Tensor, score(self.backend, logits, over_all, cross_entropy.Extras(True)).entropies)
        if targets.labels is not None:
            labelled = score(self.backend, logits, _hard(targets), cross_entropy.Extras())
            losses, hard = losses.lerp(labelled.losses, targets.alpha), labelled.stats
        return _Rows(losses, entropies, found.stats, rest, hard)

    def finish(self, span: Span, found: _Rows) -> _Rows:
        return found

    def backward(self, chunk: Chunk, rows: _Rows, upstream: Upstream) -> Tensor:
        targets, logits = records.map_tensors(chunk.take, self.targets), chunk.logits
        picked, slope = self._picked(chunk, targets.kept), divided(upstream.first, self.divisor)
        student, teacher, compared = self._few(chunk, picked, rows.rest, targets)
        scoring.write_gradient(
            self.backend, student, student, teacher, compared, rows.stats, slope * (1 - targets.alpha)
        )
        at_picks, hard = student[:, :-1] * picked.read(logits, *targets.student)[1], None
        if targets.labels is not None:
            hard = torch.empty_like(logits)
            fill_gradient(
                self.backend, hard, logits, _hard(targets), rows.hard, cross_entropy.Slopes(slope * targets.alpha)
            )
        # A picked class serves as the label, since its gradient is replaced afterwards.
        labels, options = picked.ids[:, 0].where(targets.kept, -1), cross_entropy.LossOptions(-1, 0.0, *targets.student)
        slopes = cross_entropy.Slopes(student[:, -1].contiguous())
        fill_gradient(self.backend, logits, logits, cross_entropy.LossTargets(labels, None, options), rows.rest, slopes)
        picked.write(logits, at_picks.where(targets.kept[:, None], 0))
        return logits if hard is None else logits.add_(hard)

    def outputs(self, rows: _Rows) -> tuple[Tensor | None, ...]:
        return rows.losses if self.per_token else divided(rows.losses.sum(), self.divisor), rows.entropies

    def _picked(self, chunk: Chunk, kept: Tensor) -> Picks:
        return picks(chunk.take(self.ids).where(kept[:, None], -1))

    def _few(
        self, chunk: Chunk, picked: Picks, rest: Tensor, targets: DivergenceTargets
    ) -> tuple[Tensor, Tensor, DivergenceTargets]:
        """Return the student's and teacher's logits over the k + 1 classes, and the targets for comparing them."""
        z = picked.read(chunk.logits, *targets.student)[0] - rest[:, :1]
        student = torch.cat([z.where(picked.real, -torch.inf), rest[:, 1:]], 1)
        given = chunk.take(self.logprobs).where(picked.real, -torch.inf)
        teacher = torch.cat([given, (-given.logsumexp(1, True).expm1()).clamp_min(_LEAST_REST).log()], 1)
        return student, teacher, targets._replace(labels=None, student=_AS_GIVEN, teacher=_AS_GIVEN, alpha=0.0)


def _check(picked: Picks, logprobs: Tensor, kept: Tensor, classes: int) -> None:
    ordered = picked.ids.where(picked.real, -1).sort(1).values
    distinct = ((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0)).all(1)
    valid = distinct & (ordered[:, -1] >= 0) & (ordered[:, -1] < classes)
    checks.require(valid | ~kept, IndexError, "teacher_top_k's ids must be distinct classes, and not all padding")
    # The tolerance allows for log-probabilities rounded to 16 bits, but still catches raw logits.
    too_much = logprobs.where(picked.real, -torch.inf).logsumexp(1) > 0.05
    checks.require(~too_much, ValueError, "teacher_top_k must hold log-probabilities, and these add up to more than 1")


def _normalizers_without(backend: Backend, logits: Tensor, picked: Picks, targets: DivergenceTargets) -> Tensor:
    """Return the softmax normalisers of the classes outside the top k.

    Subtracting the top k from the total instead would lose precision where the student is confident.
    """
    held, limits = logits.gather(1, picked.ids), torch.finfo(logits.dtype)
    lowest = limits.max if targets.student.scale < 0 else limits.min
    rest = scoring.normalizers(backend, logits.scatter_(1, picked.ids, lowest), targets.kept, targets.student)
    logits.scatter_(1, picked.ids, held)
    # With a softcap, the masked classes still have some probability, which must be subtracted.
    floor = transformed(rest.new_full((), lowest), *targets.student)[0]
    share = picked.real.sum(1) * (floor - rest[:, 0] - rest[:, 1]).exp()
    rest[:, 1] += torch.log1p(-share)
    return rest


def _hard(targets: DivergenceTargets) -> cross_entropy.LossTargets:
    """Return the targets for the labels' cross entropy, which is taken at temperature 1."""
    assert targets.labels is not None
    (scale, cap), temperature = targets.student, targets.temperature
    options = cross_entropy.LossOptions(cross_entropy.MASKED, 0.0, scale * temperature, cap and cap * temperature)
    return cross_entropy.LossTargets(targets.labels.where(targets.kept, cross_entropy.MASKED), None, options)
