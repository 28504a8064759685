"""`token_logprobs`: per-token cross entropy, negated. It runs the same kernels."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops.cross_entropy import op
from rooftile.ops.cross_entropy.objective import Objective, Options, prepare
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.runtime import backends, checks

backends.declare("token_logprobs")


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    overwrite_input: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> LogprobsResult:
    """Each token's log-probability under its logits, in fp32.

    Args:
        logits: (..., length, classes), or (..., length + 1, classes) with the last position unused.
        tokens: (..., length), of any integer dtype.
        temperature: Divides the logits, after `logit_scale` and `softcap`.
        return_entropy: Also gives each position's entropy.

    The other arguments are `cross_entropy`'s.
    """
    logits, shard = vocabulary.split("logits", logits, -1, process_group, vocab_start)
    tokens = shard.local("tokens", tokens)
    check_tokens("logits", logits, tokens)
    options = transforms(ignore_index, logit_scale, softcap, temperature)
    return shard.results(
        from_logits(logits, tokens, options, "entropy" if return_entropy else "", overwrite_input, shard)
    )


def check_tokens(name: str, x: Tensor, tokens: Tensor) -> bool:
    """Returns whether x has an unused last position."""
    checks.tensor(name, x, min_dims=1)
    checks.tensor("tokens", tokens, checks.INTEGERS, device=x.device)
    if x.shape[:-1] == tokens.shape:
        return False
    if tokens.dim() and x.shape[:-1] == (*tokens.shape[:-1], tokens.shape[-1] + 1):
        return True
    raise ValueError(f"tokens must have shape {tuple(x.shape[:-1])} or one position fewer, got {tuple(tokens.shape)}")


def transforms(ignore_index: int, logit_scale: float, softcap: float | None, temperature: float) -> Options:
    """Dividing capped logits is the same as dividing both their scale and their cap."""
    temperature = checks.number("temperature", temperature, 0, above=True)
    cap = None if softcap is None else checks.number("softcap", softcap, 0, above=True) / temperature
    scale = checks.number("logit_scale", logit_scale) / temperature
    return Options(checks.integer("ignore_index", ignore_index), 0.0, scale, cap)


def per_token(
    x: Tensor, classes: int, tokens: Tensor, options: Options, extra: str, shard: vocabulary.Shard
) -> Objective:
    return prepare(x, classes, tokens, None, options, "none", 0.0, None, extra, shard)


def from_logits(
    logits: Tensor, tokens: Tensor, options: Options, extra: str, overwrite_input: bool, shard: vocabulary.Shard
) -> LogprobsResult:
    """For checked arguments. An unused position is ignored and not sliced off, so its gradient needs no copy."""
    unused = logits.shape[:-1] != tokens.shape
    labels = torch.cat([tokens.long(), _ignored(tokens, options.ignore_index)], -1) if unused else tokens
    objective = per_token(logits, logits.shape[-1], labels, options, extra, shard)
    return result(objective, labels.shape, *op.apply(logits, objective, overwrite_input, shard), unused)


def result(
    objective: Objective, shape: torch.Size, losses: Tensor, _: object, entropy: Tensor, unused: bool = False
) -> LogprobsResult:
    def shaped(x: Tensor) -> Tensor:
        return x.view(shape)[..., :-1] if unused else x.view(shape)

    return LogprobsResult(0 - shaped(losses), shaped(entropy).contiguous() if objective.extra else None)


def _ignored(tokens: Tensor, ignore_index: int) -> Tensor:
    return tokens.new_full((*tokens.shape[:-1], 1), ignore_index, dtype=torch.int64)
