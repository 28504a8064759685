"""What cross entropy and the log-probabilities share above the kernels: options, and the way from rows to a result.

A back end gives each row's loss and its statistics (m, log sum exp(z - m)) for some m near its largest logit. Their
sum is the logsumexp L; kept apart, they stay exact for large logits. Ignored rows hold zeros.
Over a sharded vocabulary, three factors for backward follow them: see `sharded`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.runtime import checks
from rooftile.runtime.library import compute_dtype, record

# Kernels count columns in 32 bits.
_MAX_CLASSES = 2**30
#: The `ignore_index` of ops that take a mask instead.
MASKED = -(2**62)


@record
@dataclass(frozen=True)
class CrossEntropyResult:
    """Only `loss` is differentiable."""

    loss: Tensor
    #: The z term, reduced like the loss and included in it.
    z_loss: Tensor
    #: The share of kept rows whose prediction is their label.
    accuracy: Tensor
    #: Each row's largest logit's class: the lowest at a tie, and -1 where the row is ignored.
    predictions: Tensor


class Options(NamedTuple):
    """What a back end needs for a row's loss, beside tensors."""

    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    # Those of a `vocabulary.Shard`.
    group: str = ""
    vocab_start: int = 0


class RowOutputs(NamedTuple):
    """What a back end's forward fills. `extra` is empty, predictions (int64), entropies, or a column of each."""

    losses: Tensor
    stats: Tensor
    extra: Tensor

    def extras(self) -> tuple[Tensor | None, Tensor | None]:
        """The predictions and the entropies, where they are wanted."""
        if self.extra.dim() == 2:
            return self.extra[:, 1], self.extra[:, 0]
        extra = self.extra if self.extra.numel() else None
        return (None, extra) if self.extra.is_floating_point() else (extra, None)

    @staticmethod
    def allocate(like: Tensor, rows: int, extra: str, group: str = "") -> "RowOutputs":
        dtype = compute_dtype(like.dtype)
        return RowOutputs(
            like.new_empty(rows, dtype=dtype),
            like.new_empty((rows, 5 if group else 2), dtype=dtype),
            like.new_empty(
                (rows, 2) if " and " in extra else rows if extra else 0,
                dtype=torch.int64 if extra == "predictions" else dtype,
            ),
        )


class Upstream(NamedTuple):
    """The gradient with respect to each row's loss, and to its L squared. A scalar stands for every row."""

    loss: Tensor
    square: Tensor | None = None
    #: (rows, 2): the gradient with respect to each row's entropy, and that entropy.
    entropy: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Upstream":
        """Select rows."""
        square, entropy = (x if x is None or not x.dim() else function(x) for x in self[1:])
        return Upstream(function(self.loss) if self.loss.dim() else self.loss, square, entropy)


class Objective(NamedTuple):
    """One call's checked arguments."""

    labels: Tensor
    weight: Tensor | None
    options: Options
    reduction: str
    z_loss: float
    # Those of the loss and of its z term. A zero divisor is held as inf, which makes the quotient zero.
    divisors: tuple[Tensor, Tensor] | None
    # "", "predictions", "entropy", or without a gradient, "logged entropy" or "entropy and predictions".
    extra: str

    def reduce(self, rows: RowOutputs) -> tuple[Tensor, Tensor | None]:
        """The loss, and the z term within it."""
        loss = self._reduce(rows.losses, 0)
        if not self.z_loss:
            return loss, None
        penalty = self._reduce(rows.stats[:, :2].sum(1).square() * self.z_loss, 1)
        return loss + penalty, penalty

    def upstream(self, grad: Tensor | None, d_entropy: Tensor | None = None, entropy: Tensor | None = None) -> Upstream:
        """Carry the gradients of a Function's outputs back through `reduce`."""
        if d_entropy is not None and entropy is not None:
            return Upstream(entropy.new_zeros(()) if grad is None else grad, None, torch.stack([d_entropy, entropy], 1))
        assert grad is not None
        return Upstream(self._divide(grad, 0), self._divide(grad, 1) * self.z_loss if self.z_loss else None)

    def outputs(self, ctx: Any, rows: RowOutputs, *saved: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """What a Function returns. It saves `saved`, and then the entropy if that is differentiable."""
        ctx.save_for_backward(*saved, rows.extra if self.extra == "entropy" else None)
        if self.extra != "entropy":
            ctx.mark_non_differentiable(rows.extra)
        elif not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return *self.reduce(rows), rows.extra

    def result(
        self, shape: torch.Size, loss: Tensor, penalty: Tensor | None, predictions: Tensor
    ) -> Tensor | CrossEntropyResult:
        if self.reduction == "none":
            loss = loss.view(shape)
        if not self.extra:
            return loss
        kept = self.labels != self.options.ignore_index
        correct = ((predictions == self.labels) & kept).sum(dtype=loss.dtype)
        penalty = torch.zeros_like(loss) if penalty is None else penalty.detach().view_as(loss)
        return CrossEntropyResult(loss, penalty, correct / kept.sum().clamp_min(1), predictions.view(shape))

    def _reduce(self, terms: Tensor, which: int) -> Tensor:
        return terms if self.reduction == "none" else self._divide(terms.sum(), which)

    def _divide(self, x: Tensor, which: int) -> Tensor:
        return x if self.divisors is None else x / self.divisors[which]


def prepare(
    input: Tensor,
    classes: int,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    reduction: str,
    z_loss: float,
    normalizer: float | Tensor | None,
    extra: str,
    shard: vocabulary.Shard,
) -> Objective:
    """Check the arguments that both cross entropies take, then count the divisors."""
    if not (0 if shard.group else 1) <= classes <= _MAX_CLASSES:
        raise ValueError(f"the logits must have 1 to {_MAX_CLASSES} classes, got {classes}")
    checks.tensor("target", target, checks.INTEGERS, shape=input.shape[:-1], device=input.device)
    if weight is not None:
        checks.tensor("weight", weight, shape=(classes,), device=input.device)
    checks.one_of("reduction", reduction, ("mean", "sum", "none"))
    options = Options(
        checks.integer("ignore_index", options.ignore_index),
        checks.number("label_smoothing", options.label_smoothing, 0, 1),
        checks.number("logit_scale", options.logit_scale),
        None if options.softcap is None else checks.number("softcap", options.softcap, 0, above=True),
        shard.group,
        shard.start,
    )
    z_loss = checks.number("z_loss", z_loss, 0)
    if normalizer is not None and reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")

    dtype = compute_dtype(input.dtype)
    labels = target.long().reshape(-1).contiguous()
    if weight is not None:
        weight = weight.detach().to(dtype).contiguous()
    divisors = None
    if normalizer is not None:
        divisor = as_divisor(normalizer, input)
        divisors = divisor, divisor
    elif reduction == "mean":
        kept = labels != options.ignore_index
        count = kept.sum().clamp_min(1)
        divisors = count if weight is None else _zero_to_inf(_label_weights(weight, labels, kept, shard)), count
    return Objective(labels, weight, options, reduction, z_loss, divisors, extra)


def _label_weights(weight: Tensor, labels: Tensor, kept: Tensor, shard: vocabulary.Shard) -> Tensor:
    """Their sum. A label outside the table is another rank's, or else a bad one, which the forward pass reports."""
    local = labels - shard.start
    total = F.pad(weight, (0, 1))[local.where(kept & (local >= 0) & (local < len(weight)), len(weight))].sum()
    return vocabulary.total(total, shard.group) if shard.group else total


def require(valid: Tensor, error: type[Exception], message: str) -> None:
    """Raise at once on the CPU, and else by an assert that waits for nothing."""
    if not valid.is_cpu:
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise error(message)


def check_labels(labels: Tensor, classes: int, ignore_index: int, kernel_asserts: bool) -> None:
    """Raise at a label that names no class, unless the kernel will."""
    if kernel_asserts and not labels.is_cpu:
        return
    valid = ((labels >= 0) & (labels < classes)) | (labels == ignore_index)
    message = f"target must be in [0, {classes}) or equal ignore_index ({ignore_index})"
    if ignore_index == MASKED:
        message = f"tokens must be in [0, {classes}) wherever the mask is set"
    if labels.is_cpu and not valid.all():
        message += f", got {labels[~valid][0].item()}"
    require(valid, IndexError, message)


def as_divisor(normalizer: float | Tensor, like: Tensor) -> Tensor:
    """A checked normalizer as a scalar on the device. Zero becomes inf, which makes the quotient zero."""
    dtype = compute_dtype(like.dtype)
    if not isinstance(normalizer, Tensor):
        return _zero_to_inf(like.new_full((), checks.number("normalizer", normalizer, 0), dtype=dtype))
    checks.single("normalizer", normalizer, checks.INTEGERS + checks.FLOATS, device=like.device)
    return _zero_to_inf(normalizer.detach().reshape(()).to(dtype))


def _zero_to_inf(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, torch.inf)
