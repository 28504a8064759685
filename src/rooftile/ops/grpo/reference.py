"""The formulas, in plain differentiable PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.rows import MASKED
from rooftile.ops.grpo.objective import GRPOResult, Objective, Rollouts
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


def objective(found: LogprobsResult, advantages: Tensor, mask: Tensor | None = None, **options: Any) -> GRPOResult:
    """Compute the loss from log-probabilities. `options` are the keywords of `grpo_loss`."""
    p, normalizer, longest = found.logprobs, options.pop("normalizer", None), options.pop("max_completion_length", None)
    tensors = {name: options.pop(name, None) for name in Rollouts._fields[2:]}
    o = Objective(**options)
    losses, sums = terms(p, Rollouts(mask, advantages, **tensors), o)
    total, kl, clipped = sums.sum(0).unbind()
    count = max(1, p.numel()) if mask is None else mask.bool().sum().clamp_min(1)
    if o.loss_type in ("grpo", "sapo", "luspo"):
        total = total / max(1, len(p))
    elif o.loss_type == "dr_grpo":
        total = total / max(1, len(p) * (longest or p.shape[1]))
    else:
        total = total / (count if normalizer is None else normalizer)
    entropy = None if found.entropy is None else found.entropy.detach()
    mean_kl = kl.detach() / count if o.beta and tensors["ref_logprobs"] is not None else None
    return GRPOResult(total, losses.detach(), p.detach(), entropy, mean_kl, clipped.detach() / count)


def terms(p: Tensor, rollouts: Rollouts, o: Objective) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and each sequence's loss, KL sum and clipped count, from log-probabilities `p`."""
    m = torch.ones_like(p, dtype=torch.bool) if rollouts.mask is None else rollouts.mask.bool()

    def given(x: Tensor) -> Tensor:
        return (x[:, None] if x.dim() == 1 else x).detach().to(p.dtype).where(m, 0)

    def by_sign(positive: Tensor, pos: float, neg: float) -> Tensor:
        return torch.full_like(p, pos).where(positive, neg)

    p, a, n = p.where(m, 0), given(rollouts.advantages), m.sum(1, keepdim=True).clamp_min(1)
    rho = m.to(p.dtype) if rollouts.vllm_is_ratio is None else given(rollouts.vllm_is_ratio)
    d = p - given(p if rollouts.old_logprobs is None else rollouts.old_logprobs)
    r = _Exp.apply(d.sum(1, keepdim=True) / n if o.importance_sampling_level == "sequence" else d)
    largest = torch.finfo(p.dtype).max
    low, high, delta = (min(max(x, -largest), largest) for x in (*o.ratio_bounds(), o.delta or 0))
    clipped = torch.zeros_like(m)
    if o.loss_type == "cispo":
        loss, clipped = -rho * r.detach().clamp_max(high) * a * p, (r > high) & (a > 0)
    elif o.loss_type == "sapo":
        tau = by_sign(a > 0, o.sapo_temperature_pos, o.sapo_temperature_neg)
        loss = -rho * a * 4 / tau * torch.sigmoid(tau * (r - 1))
    elif o.loss_type == "vespo":
        least = math.log(1e-8)
        logs = d.detach().clamp(-20, 20) + rho.log().clamp(least, 20)
        s = logs.where(rho > 0, 0).sum(1, keepdim=True).clamp(least, 20)
        k = by_sign(a >= 0, o.vespo_k_pos, o.vespo_k_neg)
        lam = by_sign(a >= 0, o.vespo_lambda_pos, o.vespo_lambda_neg).clamp_min(1e-4)
        loss = -(k * s - lam * s.expm1()).exp().nan_to_num(0, 0, 0) * a * p * (rho > 0)
    else:
        loss = -rho * torch.minimum((r.clamp_max(delta) if delta else r) * a, r.clamp(low, high) * a)
        clipped = ((r < low) & (a < 0)) | ((r > high) & (a > 0))

    kl = torch.zeros_like(p)
    if o.beta and rollouts.ref_logprobs is not None:
        u = given(rollouts.ref_logprobs) - p
        kl = (u.expm1() - u) * (d.exp() if o.use_bias_correction_kl else 1)
        loss = loss + o.beta * kl
    loss = loss.where(m, 0)
    total = (loss / n if o.averages_sequences() else loss).sum(1)
    return loss, torch.stack([total, kl.detach().sum(1), clipped.sum(1, dtype=p.dtype)], 1)


class _Exp(torch.autograd.Function):
    """`exp`, except that a ratio that overflows and is then clipped gets a gradient of 0, and not 0 * inf = NaN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        product: Tensor = grad * ctx.saved_tensors[0]
        return product.where(grad != 0, 0)


def _labels(tokens: Tensor, mask: Tensor | None) -> Tensor:
    return tokens if mask is None else tokens.long().where(mask.bool(), MASKED)
