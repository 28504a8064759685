"""The checks that both GRPO ops share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.ops.cross_entropy.arguments import as_divisor
from rooftile.ops.cross_entropy.rows import MASKED
from rooftile.ops.grpo.loss import PolicyLoss
from rooftile.ops.grpo.objective import LOSS_TYPES, Objective, Rollouts
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend

_BY_TOKEN_COUNT = ("bnpo", "dapo", "cispo", "vespo")


class Arguments(NamedTuple):
    """The objective's arguments, before they are checked."""

    rollouts: Rollouts
    objective: Objective
    max_completion_length: int | None
    normalizer: float | Tensor | None

    def checked(self, backend: Backend, like: Tensor, tokens: Tensor, shard: Shard) -> tuple[PolicyLoss, Tensor]:
        """Check the arguments. Return the loss, and the tokens with `MASKED` in place of those that are masked."""
        if tokens.dim() != 2:
            raise ValueError(f"tokens must have shape (sequences, length), got {tuple(tokens.shape)}")
        objective, (sequences, length) = _checked_objective(self.objective), tokens.shape
        local = Rollouts(*[shard.local(name, x) for name, x in zip(Rollouts._fields, self.rollouts, strict=True)])
        kept, rollouts = _checked_rollouts(local, objective, like, tokens)
        if self.max_completion_length is not None:
            length = checks.integer("max_completion_length", self.max_completion_length, 1)
        count, kind = kept.sum().clamp_min(1), objective.loss_type
        if self.normalizer is not None:
            if kind not in _BY_TOKEN_COUNT:
                raise ValueError(f"normalizer needs a loss_type of {', '.join(_BY_TOKEN_COUNT)}, got {kind!r}")
            divisor = as_divisor(shard.local("normalizer", self.normalizer), like)
        elif kind in _BY_TOKEN_COUNT:
            divisor = count
        else:
            divisor = count.new_full((), sequences * length if kind == "dr_grpo" else sequences).clamp_min(1)
        return PolicyLoss(backend, rollouts, objective, count, divisor), tokens.long().where(kept, MASKED)


def _checked_objective(o: Objective) -> Objective:
    """Check the objective's options. A bound on the ratio may exceed fp32's range, and then has no effect."""
    checks.one_of("loss_type", o.loss_type, LOSS_TYPES)
    checks.one_of("importance_sampling_level", o.importance_sampling_level, ("token", "sequence"))
    return Objective(
        o.loss_type,
        o.importance_sampling_level,
        checks.number("beta", o.beta, 0),
        bool(o.use_bias_correction_kl),
        checks.number("epsilon", o.epsilon, 0, math.inf),
        None if o.epsilon_high is None else checks.number("epsilon_high", o.epsilon_high, 0, math.inf),
        None if o.delta is None else checks.number("delta", o.delta, 0, math.inf, above=True),
        checks.divisor("sapo_temperature_pos", o.sapo_temperature_pos),
        checks.divisor("sapo_temperature_neg", o.sapo_temperature_neg),
        checks.number("vespo_k_pos", o.vespo_k_pos) if o.loss_type == "vespo" else 0.0,
        checks.number("vespo_lambda_pos", o.vespo_lambda_pos),
        checks.number("vespo_k_neg", o.vespo_k_neg) if o.loss_type == "vespo" else 0.0,
        checks.number("vespo_lambda_neg", o.vespo_lambda_neg),
    )


def _checked_rollouts(given: Rollouts, objective: Objective, like: Tensor, tokens: Tensor) -> tuple[Tensor, Rollouts]:
    shape, (mask, advantages, old, ref, ratio) = tokens.shape, given

    def per_token(name: str, x: Tensor, each_sequence: bool = False) -> Tensor:
        checks.tensor(name, x, shape=None if each_sequence else shape, device=like.device)
        if x.shape != shape and x.shape != (shape[0],) and x.shape != (shape[0], 1):
            raise ValueError(f"{name} must have shape ({shape[0]},) or {tuple(shape)}, got {tuple(x.shape)}")
        return (x[:, None] if x.dim() == 1 else x).detach().to(library.compute_dtype(like.dtype)).expand(shape)

    if objective.beta and ref is None:
        raise ValueError(f"ref_logprobs must be a tensor when beta is not 0, got None with beta={objective.beta}")
    if mask is not None:
        checks.tensor("mask", mask, checks.MASKS, shape=shape, device=like.device)
    advantages = per_token("advantages", advantages, True)
    old = None if old is None else per_token("old_logprobs", old)
    ref = None if ref is None else per_token("ref_logprobs", ref)
    ratio = None if ratio is None else per_token("vllm_is_ratio", ratio, objective.loss_type != "vespo")
    kept = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    return kept, Rollouts(kept, advantages, old, ref if objective.beta else None, ratio)
