"""What both GRPO ops share: their checked arguments, and the objective over (sequences, tokens) log-probabilities."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.objective import MASKED, as_divisor
from rooftile.runtime import checks, library

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
_BY_TOKEN_COUNT = ("bnpo", "dapo", "cispo", "vespo")


@library.record
@dataclass(frozen=True)
class GRPOResult:
    """Only `loss` is differentiable. The per-token fields are 0 where masked."""

    loss: Tensor
    per_token_loss: Tensor
    logprobs: Tensor
    #: None unless asked for.
    entropy: Tensor | None
    #: The mean over kept tokens, without beta. None when beta is 0.
    kl: Tensor | None
    #: The share of kept tokens that were clipped.
    clip_ratio: Tensor


class Batch(NamedTuple):
    """Each is (sequences, tokens), with any strides. `ref` is None when beta is 0."""

    kept: Tensor
    advantages: Tensor
    old: Tensor | None
    ref: Tensor | None
    ratio: Tensor | None


class Rule(NamedTuple):
    """What a back end needs beside tensors."""

    loss_type: str
    sequence_level: bool
    correct_kl: bool
    beta: float
    # The bounds on the ratio. For cispo, only `high` counts.
    low: float
    high: float
    delta: float | None
    # Where the advantage is positive, and elsewhere: sapo's temperature or vespo's k, then vespo's lambda.
    pos: float
    neg: float
    lambda_pos: float
    lambda_neg: float

    def couples_tokens(self) -> bool:
        return self.sequence_level or self.loss_type == "vespo"


class Policy(NamedTuple):
    batch: Batch
    rule: Rule
    #: The tokens, or `MASKED`.
    labels: Tensor
    kept_count: Tensor
    #: Of the sequences' losses' sum.
    divisor: Tensor

    def evaluate(self, logprobs: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The loss; each token's loss; the means of KL and clipping; the gradient times the divisor."""
        per_token, slope, sums = _grpo_objective(backend, logprobs, *self.batch, *self.rule)
        totals = sums.sum(0)
        return totals[0] / self.divisor, per_token, totals[1:] / self.kept_count, slope

    def result(
        self, loss: Tensor, per_token: Tensor, means: Tensor, logprobs: Tensor, entropy: Tensor | None
    ) -> GRPOResult:
        kl, clip_ratio = means.detach().unbind()
        entropy = None if entropy is None else entropy.detach()
        return GRPOResult(
            loss, per_token.detach(), logprobs.detach(), entropy, kl if self.rule.beta else None, clip_ratio
        )


class Loss(torch.autograd.Function):
    """The objective, on log-probabilities that carry their own graph."""

    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, policy: Policy, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        loss, per_token, means, slope = policy.evaluate(logprobs, backend)
        ctx.save_for_backward(logprobs, slope, policy.divisor)
        ctx.mark_non_differentiable(per_token, means)
        return loss, per_token, means

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor, *_: Tensor) -> library.Gradients:
        return saved[1] * (grad / saved[2]), None, None


def check_rule(
    loss_type: str,
    level: str,
    correct_kl: bool,
    beta: float,
    epsilon: float,
    epsilon_high: float | None,
    delta: float | None,
    sapo: tuple[float, float],
    vespo: tuple[float, float, float, float],
) -> Rule:
    checks.one_of("loss_type", loss_type, LOSS_TYPES)
    checks.one_of("importance_sampling_level", level, ("token", "sequence"))
    epsilon = checks.number("epsilon", epsilon, 0)
    default = 5.0 if loss_type == "cispo" else epsilon
    high = default if epsilon_high is None else checks.number("epsilon_high", epsilon_high, 0)
    delta = None if delta is None else checks.number("delta", delta, 0, above=True)
    pos = checks.number("sapo_temperature_pos", sapo[0], 0, above=True)
    neg = checks.number("sapo_temperature_neg", sapo[1], 0, above=True)
    if loss_type == "vespo":
        pos, neg = checks.number("vespo_k_pos", vespo[0]), checks.number("vespo_k_neg", vespo[2])
    lambda_pos = max(1e-4, checks.number("vespo_lambda_pos", vespo[1]))
    lambda_neg = max(1e-4, checks.number("vespo_lambda_neg", vespo[3]))
    return Rule(
        loss_type, level == "sequence", bool(correct_kl), checks.number("beta", beta), 1 - epsilon,
        high if loss_type == "cispo" else 1 + high, delta, pos, neg, lambda_pos, lambda_neg,
    )  # fmt: skip


def prepare(
    like: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    vllm_is_ratio: Tensor | None,
    rule: Rule,
    max_completion_length: int | None,
    normalizer: float | Tensor | None,
) -> Policy:
    """Check the tensors against `tokens`, then count the divisor."""
    if tokens.dim() != 2:
        raise ValueError(f"tokens must have shape (sequences, length), got {tuple(tokens.shape)}")
    (sequences, length), dtype = tokens.shape, library.compute_dtype(like.dtype)

    def per_token(name: str, x: Tensor, each_sequence: bool = False) -> Tensor:
        checks.tensor(name, x, shape=None if each_sequence else tokens.shape, device=like.device)
        if x.shape != tokens.shape and x.shape != (sequences,) and x.shape != (sequences, 1):
            raise ValueError(f"{name} must have shape ({sequences},) or {tuple(tokens.shape)}, got {tuple(x.shape)}")
        return (x[:, None] if x.dim() == 1 else x).detach().to(dtype).expand(tokens.shape)

    if rule.beta and ref_logprobs is None:
        raise ValueError(f"ref_logprobs must be a tensor when beta is not 0, got None with beta={rule.beta}")
    if normalizer is not None and rule.loss_type not in _BY_TOKEN_COUNT:
        raise ValueError(f"normalizer needs a loss_type of {', '.join(_BY_TOKEN_COUNT)}, got {rule.loss_type!r}")
    if max_completion_length is not None:
        length = checks.integer("max_completion_length", max_completion_length, 1)
    if mask is not None:
        checks.tensor(
            "mask", mask, (torch.bool, *checks.INTEGERS, *checks.FLOATS), shape=tokens.shape, device=like.device
        )
    advantages = per_token("advantages", advantages, True)
    old = None if old_logprobs is None else per_token("old_logprobs", old_logprobs)
    ref = None if ref_logprobs is None else per_token("ref_logprobs", ref_logprobs)
    ratio = None if vllm_is_ratio is None else per_token("vllm_is_ratio", vllm_is_ratio, rule.loss_type != "vespo")

    kept = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    count = kept.sum().clamp_min(1)
    if normalizer is not None:
        divisor = as_divisor(normalizer, like)
    elif rule.loss_type in _BY_TOKEN_COUNT:
        divisor = count
    else:
        divisor = count.new_full((), sequences * length if rule.loss_type == "dr_grpo" else sequences).clamp_min(1)
    batch = Batch(kept, advantages, old, ref if rule.beta else None, ratio)
    return Policy(batch, rule, tokens.long().where(kept, MASKED), count, divisor)


def allocate(logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, the slope of its sequence's loss, and each sequence's loss, KL sum and clipped count."""
    return (
        logprobs.new_empty(logprobs.shape),
        logprobs.new_empty(logprobs.shape),
        logprobs.new_empty(logprobs.shape[0], 3),
    )


@library.kernel(__package__)
def _grpo_objective(
    backend: str,
    logprobs: Tensor,
    kept: Tensor,
    advantages: Tensor,
    old: Tensor | None,
    ref: Tensor | None,
    ratio: Tensor | None,
    loss_type: str,
    sequence_level: bool,
    correct_kl: bool,
    beta: float,
    low: float,
    high: float,
    delta: float | None,
    pos: float,
    neg: float,
    lambda_pos: float,
    lambda_neg: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate(logprobs)


def unpack(args: tuple[Any, ...]) -> tuple[Batch, Rule, tuple[Tensor, ...]]:
    """An operator's flat arguments, and whatever follows them."""
    first, second = len(Batch._fields), len(Batch._fields) + len(Rule._fields)
    return Batch(*args[:first]), Rule(*args[first:second]), args[second:]
