"""The formulas, in plain differentiable PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.runtime.library import widen


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_mean_logits: bool = False,
    return_log_sum_sq_probs: bool = False,
) -> LogprobsResult:
    kept = tokens.long() != ignore_index
    z = logit_scale * widen(_used(logits, tokens)).where(kept[..., None], 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    log_p = (z / temperature).log_softmax(-1)
    chosen = log_p.gather(-1, tokens.long().where(kept, 0)[..., None])[..., 0].where(kept, 0)
    entropy = -(log_p.exp() * log_p.where(log_p > -torch.inf, 0)).sum(-1)
    others = entropy, (z.detach() / temperature).mean(-1), (2 * log_p.detach()).logsumexp(-1)
    wanted = return_entropy, return_mean_logits, return_log_sum_sq_probs
    return LogprobsResult(chosen, *(x.where(kept, 0) if want else None for x, want in zip(others, wanted, strict=True)))


def linear_token_logprobs(
    input: Tensor, linear_weight: Tensor, tokens: Tensor, *, linear_bias: Tensor | None = None, **options: Any
) -> LogprobsResult:
    kept = tokens.long() != options.get("ignore_index", -100)
    logits = F.linear(_used(input, tokens).where(kept[..., None], 0), linear_weight, linear_bias)
    return token_logprobs(logits, tokens, **options)


def _used(x: Tensor, tokens: Tensor) -> Tensor:
    return x if x.shape[:-1] == tokens.shape else x[..., :-1, :]
