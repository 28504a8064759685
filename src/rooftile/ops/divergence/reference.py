"""The formulas, in plain differentiable PyTorch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.divergence.arguments import DISTANCE
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.runtime.library import widen


def divergence(
    student_logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "mean",
    labels: Tensor | None = None,
    alpha: float = 0.5,
    return_entropy: bool = False,
    **transforms: Any,
) -> Tensor | DivergenceResult:
    kept = _kept(student_logits, mask, labels)

    def transformed(name: str, logits: Tensor) -> Tensor:
        z: Tensor = transforms.get(f"{name}_logit_scale", 1.0) * widen(logits).where(kept[..., None], 0)
        cap: float | None = transforms.get(f"{name}_softcap")
        return z if cap is None else cap * torch.tanh(z / cap)

    student, teacher = transformed("student", student_logits), transformed("teacher", teacher_logits.detach())
    log_q, log_p = ((z / temperature).log_softmax(-1) for z in (student, teacher))
    losses = between(log_q, log_p, beta)
    if labels is not None:
        chosen = student.log_softmax(-1).gather(-1, labels.long().where(kept, 0)[..., None])[..., 0]
        losses = (1 - alpha) * losses - alpha * chosen
    losses = losses.where(kept, 0)
    loss = losses if reduction == "none" else losses.sum() / (kept.sum().clamp_min(1) if reduction == "mean" else 1)
    if not return_entropy:
        return loss
    return DivergenceResult(loss, -_kl(log_q, torch.zeros_like(log_q)).where(kept, 0).detach())


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    **options: Any,
) -> Tensor | DivergenceResult:
    kept = _kept(student_hidden, mask, options.get("labels"))
    student = F.linear(student_hidden.where(kept[..., None], 0), student_weight, student_bias)
    return divergence(student, F.linear(teacher_hidden, teacher_weight, teacher_bias), mask, **options)


def between(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    if beta == DISTANCE:
        return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2
    if beta in (0, 1):
        return _kl(log_q, log_p) if beta else _kl(log_p, log_q)
    parts = log_p + math.log(beta), log_q + math.log1p(-beta)
    log_m = torch.logaddexp(*(x.clamp_min(-1e30) for x in parts))
    return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def _kept(x: Tensor, mask: Tensor | None, labels: Tensor | None) -> Tensor:
    kept = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
    return kept if labels is None else kept & (labels != -100)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    return (log_a.exp() * (log_a - log_b).where(log_a != -math.inf, 0)).sum(-1)
