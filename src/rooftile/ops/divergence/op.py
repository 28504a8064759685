"""`divergence`, from both models' logits."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.loss import divided
from rooftile.ops.divergence.arguments import Mixture, checked_divisor, checked_targets, require_same_shard
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.ops.divergence.rows import DivergenceRows, DivergenceTargets, allocate_rows
from rooftile.ops.divergence.scoring import score, write_gradient
from rooftile.runtime import checks, library, operators
from rooftile.runtime.backends import Backend


def divergence(
    student_logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    labels: Tensor | None = None,
    alpha: float | None = None,
    ignore_index: int = -100,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    return_entropy: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> Tensor | DivergenceResult:
    """Measure how far the student's softmax q is from the teacher's p, in fp32. The teacher gets no gradient.

    Args:
        student_logits, teacher_logits: (..., classes).
        mask: (...), nonzero at the tokens that count. The others have zero loss and gradient, whatever they hold.
        beta: 0 is KL(p || q), and 1 is KL(q || p). Between them it is `beta * KL(p || m) + (1 - beta) * KL(q || m)`,
            with `m = beta * p + (1 - beta) * q`.
        temperature: Divides both sides' logits, after their scales and softcaps.
        normalizer: What "mean" divides by, in place of the count of non-ignored tokens.
        labels: The loss becomes `alpha` times their cross entropy at temperature 1, plus `1 - alpha` times the
            divergence. `alpha` defaults to 0.5. A token labelled `ignore_index` does not count.
        process_group, vocab_start: As in `cross_entropy`. Both sides are sharded alike.
    """
    student_logits, shard = vocabulary.split("student_logits", student_logits, -1, process_group, vocab_start)
    teacher_logits, other = vocabulary.split("teacher_logits", teacher_logits, -1, process_group, vocab_start)
    checks.tensor("student_logits", student_logits, min_dims=1)
    checks.tensor("teacher_logits", teacher_logits, min_dims=1, device=student_logits.device)
    sides = (student_logit_scale, student_softcap), (teacher_logit_scale, teacher_softcap)
    mixture, shape = Mixture(beta, temperature, labels, alpha, ignore_index, *sides), student_logits.shape[:-1]
    classes = student_logits.shape[-1], teacher_logits.shape[-1]
    targets = checked_targets(student_logits, classes, mask, mixture, shard)
    require_same_shard(shard, other)
    checks.tensor("teacher_logits", teacher_logits, shape=student_logits.shape)
    divisor = checked_divisor(student_logits, targets.kept, reduction, shard.local("normalizer", normalizer))
    backend = dispatch.select("divergence", student_logits, teacher_logits)
    losses, entropies = _Divergence.apply(student_logits, teacher_logits.detach(), targets, backend)
    loss: Tensor = losses.view(shape) if reduction == "none" else divided(losses.sum(), divisor)
    return shard.results(DivergenceResult(loss, entropies.view(shape)) if return_entropy else loss)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, targets: DivergenceTargets, backend: Backend) -> Any:
        rows = _forward(backend, student, teacher, targets)
        ctx.save_for_backward(student, teacher, rows.stats)
        ctx.targets, ctx.backend = targets, backend
        ctx.mark_non_differentiable(rows.entropies)
        return rows.losses, rows.entropies

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor, _: Tensor) -> library.Gradients:
        student, teacher, stats = saved
        return _backward(ctx.backend, student, teacher, ctx.targets, stats, grad), None, None, None


def _allocate(backend: Backend, student: Tensor, teacher: Tensor, targets: DivergenceTargets) -> DivergenceRows:
    return allocate_rows(student, targets.kept.shape[0])


_forward = operators.define("divergence", _allocate)(score)


@operators.define("divergence_backward", lambda backend, student, *_: student.new_empty(student.shape))
def _backward(
    backend: Backend, student: Tensor, teacher: Tensor, targets: DivergenceTargets, stats: Tensor, upstream: Tensor
) -> Tensor:
    gradient = student.new_empty(student.shape)
    write_gradient(backend, gradient, student, teacher, targets, stats, upstream)
    return gradient
