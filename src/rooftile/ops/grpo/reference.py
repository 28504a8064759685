"""The formulas, in plain differentiable PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.objective import MASKED
from rooftile.ops.grpo.policy import GRPOResult
from rooftile.ops.logprobs import reference
from rooftile.ops.logprobs.result import LogprobsResult

_TRANSFORMS = "linear_bias", "temperature", "logit_scale", "softcap", "return_entropy"


def grpo_loss(
    logits: Tensor, tokens: Tensor, advantages: Tensor, mask: Tensor | None = None, **options: Any
) -> GRPOResult:
    transforms = {name: options.pop(name) for name in _TRANSFORMS if name in options}
    found = reference.token_logprobs(logits, _labels(tokens, mask), ignore_index=MASKED, **transforms)
    return objective(found, advantages, mask, **options)


def linear_grpo_loss(
    input: Tensor, linear_weight: Tensor, tokens: Tensor, advantages: Tensor, mask: Tensor | None = None, **options: Any
) -> GRPOResult:
    transforms = {name: options.pop(name) for name in _TRANSFORMS if name in options}
    labels = _labels(tokens, mask)
    found = reference.linear_token_logprobs(input, linear_weight, labels, ignore_index=MASKED, **transforms)
    return objective(found, advantages, mask, **options)


def objective(
    found: LogprobsResult,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    loss_type: str = "dapo",
    importance_sampling_level: str = "token",
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = True,
    vllm_is_ratio: Tensor | None = None,
    max_completion_length: int | None = None,
    normalizer: float | Tensor | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> GRPOResult:
    p = found.logprobs
    m = torch.ones_like(p, dtype=torch.bool) if mask is None else mask.bool()

    def given(x: Tensor) -> Tensor:
        return (x[:, None] if x.dim() == 1 else x).detach().to(p.dtype).where(m, 0)

    def by_sign(positive: Tensor, pos: float, neg: float) -> Tensor:
        return torch.full_like(p, pos).where(positive, neg)

    a, n = given(advantages), m.sum(1, keepdim=True).clamp_min(1)
    rho = m.to(p.dtype) if vllm_is_ratio is None else given(vllm_is_ratio)
    d = p - given(p if old_logprobs is None else old_logprobs)
    r = (d.sum(1, keepdim=True) / n if importance_sampling_level == "sequence" else d).exp()
    clipped = torch.zeros_like(m)
    if loss_type == "cispo":
        cap = 5.0 if epsilon_high is None else epsilon_high
        loss, clipped = -rho * r.detach().clamp_max(cap) * a * p, (r > cap) & (a > 0)
    elif loss_type == "sapo":
        tau = by_sign(a > 0, sapo_temperature_pos, sapo_temperature_neg)
        loss = -rho * a * 4 / tau * torch.sigmoid(tau * (r - 1))
    elif loss_type == "vespo":
        least = math.log(1e-8)
        logs = d.detach().clamp(-20, 20) + rho.log().clamp(least, 20)
        s = logs.where(rho > 0, 0).sum(1, keepdim=True).clamp(least, 20)
        k, lam = by_sign(a >= 0, vespo_k_pos, vespo_k_neg), by_sign(a >= 0, vespo_lambda_pos, vespo_lambda_neg)
        lam = lam.clamp_min(1e-4)
        loss = -(lam + k * s - lam * s.exp()).exp().nan_to_num(0, 0, 0) * a * p * (rho > 0)
    else:
        low, high = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
        loss = -rho * torch.minimum(r.clamp_max(math.inf if delta is None else delta) * a, r.clamp(low, high) * a)
        clipped = ((r < low) & (a < 0)) | ((r > high) & (a > 0))

    count, mean_kl = m.sum().clamp_min(1), None
    if beta and ref_logprobs is not None:
        u = given(ref_logprobs) - p
        kl = (u.expm1() - u) * (d.exp() if use_bias_correction_kl else 1)
        loss, mean_kl = loss + beta * kl, kl.detach().sum() / count
    loss = loss.where(m, 0)
    if loss_type in ("grpo", "sapo"):
        total = (loss / n).sum() / max(1, len(p))
    elif loss_type == "dr_grpo":
        total = loss.sum() / max(1, len(p) * (max_completion_length or p.shape[1]))
    elif loss_type == "luspo":
        total = loss.sum() / max(1, len(p))
    else:
        total = loss.sum() / (count if normalizer is None else normalizer)
    entropy = None if found.entropy is None else found.entropy.detach()
    return GRPOResult(total, loss.detach(), p.detach(), entropy, mean_kl, clipped.sum(dtype=p.dtype) / count)


def _labels(tokens: Tensor, mask: Tensor | None) -> Tensor:
    return tokens if mask is None else tokens.long().where(mask.bool(), MASKED)
