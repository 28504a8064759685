"""The formulas, in plain differentiable PyTorch. In fp64 they are the oracle for tests and benchmarks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime.library import widen


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
) -> Tensor:
    kept = target.long() != ignore_index
    label = target.long().where(kept, 0)
    z = logit_scale * widen(input).where(kept[..., None], 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    w = z.new_ones(z.shape[-1]) if weight is None else weight.detach().to(z.dtype)
    surprise = -z.log_softmax(-1)

    loss = (1 - label_smoothing) * w[label] * surprise.gather(-1, label[..., None])[..., 0]
    if label_smoothing:
        loss = loss + label_smoothing * (w * surprise).mean(-1)
    loss = loss.where(kept, 0)
    penalty = (z_loss * z.logsumexp(-1) ** 2).where(kept, 0)

    if reduction == "none":
        return loss + penalty
    if reduction == "sum":
        return (loss + penalty).sum()
    if normalizer is not None:
        return _divide((loss + penalty).sum(), torch.as_tensor(normalizer, dtype=z.dtype, device=z.device))
    return _divide(loss.sum(), w[label].where(kept, 0).sum()) + _divide(penalty.sum(), kept.sum().to(z.dtype))


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = None, **options: Any
) -> Tensor:
    kept = target.long() != options.get("ignore_index", -100)
    return cross_entropy(F.linear(input.where(kept[..., None], 0), linear_weight, linear_bias), target, **options)


def _divide(total: Tensor, divisor: Tensor) -> Tensor:
    return total / divisor.where(divisor != 0, torch.inf).reshape(())
