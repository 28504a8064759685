"""`token_logprobs`: per-token cross entropy, negated. It runs the same kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import op
from rooftile.ops.cross_entropy.arguments import checked_targets
from rooftile.ops.cross_entropy.loss import CrossEntropy, Reduction
from rooftile.ops.cross_entropy.rows import Extras, LossOptions
from rooftile.ops.head import autograd as head
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.ops.logprobs.statistics import Statistics
from rooftile.runtime import checks
from rooftile.runtime.backends import Backend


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
    overwrite_input: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> LogprobsResult:
    """Return each token's log-probability under its logits, in fp32.

    Args:
        logits: (..., length, classes), or (..., length + 1, classes) with the last position unused.
        tokens: (..., length), of any integer dtype.
        temperature: Divides the logits, after `logit_scale` and `softcap`.
        return_entropy: Also return each position's entropy.
        return_mean_logits, return_log_sum_sq_probs: Also return these statistics, which have no gradient. Each reads
            the logits once more.

    The other arguments are `cross_entropy`'s.
    """
    logits, shard = vocabulary.split("logits", logits, -1, process_group, vocab_start)
    tokens = shard.local("tokens", tokens)
    check_tokens("logits", logits, tokens)
    options, entropy = transforms(ignore_index, logit_scale, softcap, temperature), bool(return_entropy)
    figures = bool(return_mean_logits), bool(return_log_sum_sq_probs)
    request = LogprobsRequest(dispatch.select("token_logprobs", logits), options, shard, entropy, entropy, *figures)
    return shard.results(request.from_logits(logits, tokens, overwrite_input))


class LogprobsRequest(NamedTuple):
    """The options for computing log-probabilities, from logits or through a fused head."""

    backend: Backend
    options: LossOptions
    shard: vocabulary.Shard
    entropy: bool
    differentiable_entropy: bool
    mean_logits: bool = False
    log_sum_sq_probs: bool = False

    def loss(self, x: Tensor, classes: int, tokens: Tensor) -> CrossEntropy:
        """Return the per-token cross entropy whose negation is the log-probabilities.

        It always rounds a head's logits, so that the log-probabilities do not depend on what else is requested.
        """
        targets = checked_targets(x, classes, tokens, None, self.options, self.shard)
        return CrossEntropy(self.backend, targets, Extras(self.entropy), Reduction(), self.differentiable_entropy)

    def from_logits(self, logits: Tensor, tokens: Tensor, overwrite_input: bool) -> LogprobsResult:
        """Compute log-probabilities from logits.

        An unused last position is ignored and not sliced off, so that the gradient needs no copy.
        """
        labels = tokens
        if logits.shape[:-1] != tokens.shape:
            ignored = tokens.new_full((*tokens.shape[:-1], 1), self.options.ignore_index, dtype=torch.int64)
            labels = torch.cat([tokens.long(), ignored], -1)
        loss = self.loss(logits, logits.shape[-1], labels)
        outputs = op.apply(loss, logits, overwrite_input, self.shard)[:2]
        if self.mean_logits or self.log_sum_sq_probs:
            statistics = Statistics(loss, self.mean_logits, self.log_sum_sq_probs)
            found = [op.rows_of(x.backend, logits.detach(), x.targets, Extras()) for x in statistics.passes()]
            outputs += statistics.figures(found)[1:]
        return _result(outputs, labels.shape, unused=labels is not tokens)

    def from_head(self, input: Tensor, layer: Layer, settings: Settings, tokens: Tensor) -> LogprobsResult:
        statistics = Statistics(self.loss(input, len(layer.weight), tokens), self.mean_logits, self.log_sum_sq_probs)
        return _result(head.apply(statistics, layer, settings)[:4], tokens.shape)


def check_tokens(name: str, x: Tensor, tokens: Tensor) -> bool:
    """Check `tokens` against `x`, and return whether `x` has an unused last position."""
    checks.tensor(name, x, min_dims=1)
    checks.tensor("tokens", tokens, checks.INTEGERS, device=x.device)
    if x.shape[:-1] == tokens.shape:
        return False
    if tokens.dim() and x.shape[:-1] == (*tokens.shape[:-1], tokens.shape[-1] + 1):
        return True
    raise ValueError(f"tokens must have shape {tuple(x.shape[:-1])} or one position fewer, got {tuple(tokens.shape)}")


def transforms(
    ignore_index: int, logit_scale: float, softcap: float | None, temperature: float, side: str = ""
) -> LossOptions:
    """Check the logits' transforms, and fold the temperature into them by dividing both the scale and the softcap.

    `side` is a prefix for the arguments' names in error messages.
    """
    temperature, cap = checks.divisor("temperature", temperature), None
    if softcap is not None:
        cap = checks.divisor(f"{side}softcap / temperature", checks.divisor(f"{side}softcap", softcap) / temperature)
    scale = checks.number(f"{side}logit_scale", logit_scale)
    scale = checks.number(f"{side}logit_scale / temperature", scale / temperature)
    return LossOptions(checks.integer("ignore_index", ignore_index), 0.0, scale, cap)


def _result(outputs: tuple[Any, ...], shape: torch.Size, unused: bool = False) -> LogprobsResult:
    def shaped(x: Tensor) -> Tensor:
        return x.view(shape)[..., :-1] if unused else x.view(shape)

    return LogprobsResult(0 - shaped(outputs[0]), *[None if x is None else shaped(x).contiguous() for x in outputs[1:]])
