"""The PyTorch back end. It runs inside an operator, below autograd, so it forms the slopes itself."""

import math
from typing import Any

import torch
from torch import Tensor

from rooftile.ops.grpo.policy import unpack


def grpo_objective(logprobs: Tensor, *args: Any) -> None:
    batch, rule, (terms, slopes, sums) = unpack(args)
    m, p = batch.kept, logprobs
    a, n = batch.advantages.where(m, 0), m.sum(1, keepdim=True).clamp_min(1)
    rho = m.to(p.dtype) if batch.ratio is None else batch.ratio.where(m, 0)
    d = torch.zeros_like(p) if batch.old is None else (p - batch.old).where(m, 0)
    r = (d.sum(1, keepdim=True) / n if rule.sequence_level else d).exp()

    # The policy term, and its slopes by this token's log-probability and by the log of its ratio.
    by_p, by_log_r, clipped = torch.zeros_like(p), torch.zeros_like(p), torch.zeros_like(m)
    if rule.loss_type == "cispo":
        by_p, clipped = -rho * r.clamp_max(rule.high) * a, (r > rule.high) & (a > 0)
        loss = by_p * p
    elif rule.loss_type == "vespo":
        least = math.log(1e-8)
        s = (d.clamp(-20, 20) + rho.log().clamp(least, 20)).where(rho > 0, 0).sum(1, keepdim=True).clamp(least, 20)
        k = torch.full_like(p, rule.pos).where(a >= 0, rule.neg)
        lam = torch.full_like(p, rule.lambda_pos).where(a >= 0, rule.lambda_neg)
        by_p = (-(k * s - lam * s.expm1()).exp().nan_to_num(0, 0, 0) * a).where(rho > 0, 0)
        loss = by_p * p
    elif rule.loss_type == "sapo":
        tau = torch.full_like(p, rule.pos).where(a > 0, rule.neg)
        gate = torch.sigmoid(tau * (r - 1))
        slope = -4 * rho * a * gate * torch.sigmoid(tau * (1 - r))
        loss, by_log_r = -rho * a * 4 / tau * gate, (slope * r).where(slope != 0, 0)
    else:
        capped, bounded = r if rule.delta is None else r.clamp_max(rule.delta), r.clamp(rule.low, rule.high)
        # As in autograd, the two sides of a minimum share its gradient at a tie.
        share = (1 + (bounded * a - capped * a).sign()) / 2
        slope = -rho * a * (share * (capped == r) + (1 - share) * (bounded == r))
        loss, by_log_r = -rho * torch.minimum(capped * a, bounded * a), (slope * r).where(slope != 0, 0)
        clipped = ((r < rule.low) & (a < 0)) | ((r > rule.high) & (a > 0))

    kl = torch.zeros_like(p)
    if batch.ref is not None:
        u = (batch.ref - p).where(m, 0)
        kl, slope = u.expm1() - u, -u.expm1()
        if rule.correct_kl:
            kl, slope = kl * d.exp(), -u * d.exp()
        loss, by_p = loss + rule.beta * kl, by_p + rule.beta * slope
    by_log_r = by_log_r.where(m, 0)
    weight = 1 / n.to(p.dtype) if rule.loss_type in ("grpo", "sapo") else 1
    terms.copy_(loss.where(m, 0))
    slopes.copy_((by_p + (by_log_r.sum(1, keepdim=True) / n if rule.sequence_level else by_log_r)).where(m, 0) * weight)
    torch.stack([(terms * weight).sum(1), kl.sum(1), clipped.sum(1, dtype=p.dtype)], 1, out=sums)
