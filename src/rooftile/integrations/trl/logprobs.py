"""Tokens' log-probabilities from a head, with the statistics that TRL's trainers ask for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.layer import step
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.arguments import checked_targets
from rooftile.ops.cross_entropy.loss import CrossEntropy, Reduction
from rooftile.ops.cross_entropy.rows import Extras
from rooftile.ops.head import autograd as head
from rooftile.ops.head.chunks import PER_TOKEN_BYTES
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.logprobs.op import transforms
from rooftile.ops.logprobs.picked import logprobs_of
from rooftile.ops.logprobs.statistics import Statistics
from rooftile.runtime import checks
from rooftile.runtime.library import autocast_dtype

OP = "linear_token_logprobs"
_OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def compute(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Compute what TRL's `ChunkedLogProbFunction` does, with our fused head.

    `support_ids` and `score_ids` are padded with -1. With `support_ids`, each token's softmax is over those classes
    alone.
    """
    weight, head_bytes = step.head_operands(weight)
    backend, (weight, bias) = dispatch.select(OP, hidden), first_rows(vocab_size, weight, bias)
    options = transforms(-100, logit_scale, final_logit_softcapping, temperature)
    labels = checked_targets(hidden, len(weight), targets, None, options, Shard())
    # A policy and an equal reference model must agree to the bit, whatever each is asked for and whichever trains.
    # So every call runs the same kernel on the same chunks.
    surprise = CrossEntropy(backend, labels, Extras(True, True), Reduction(), "entropy" in outputs)
    settings = Settings(backend, autocast_dtype(hidden), head_bytes or PER_TOKEN_BYTES)
    statistics = Statistics(surprise, "mean_logits" in outputs, "log_sum_sq_probs" in outputs)
    layer, scored = Layer(hidden, weight, bias), None
    if support_ids is None and score_ids is None:
        losses, entropy, mean, log_sum_sq, predictions = head.apply(statistics, layer, settings)
        logprobs = -losses
    else:
        # The target counts as part of its support, so that an empty one gives a log-probability of 0.
        target, scores = labels.labels[:, None], 0 if score_ids is None else score_ids.shape[1]
        ids = torch.cat([x.long() for x in (score_ids, target, support_ids) if x is not None], 1)
        checks.require(ids < len(weight), IndexError, "a sampling mask or a scored id is not among the classes")
        found, entropy, mean, log_sum_sq, predictions = logprobs_of(ids, statistics, layer, settings)
        if support_ids is not None:
            found = found - _log_mass(found[:, scores:], ids[:, scores:])
        logprobs = found[:, scores]
        if score_ids is not None:
            scored = found[:, :scores].where(score_ids >= 0, 0)
    is_top1 = predictions == targets if "is_top1" in outputs else None
    return logprobs, entropy if "entropy" in outputs else None, log_sum_sq, mean, is_top1, scored


def _log_mass(logprobs: Tensor, ids: Tensor) -> Tensor:
    """Return the log of the total probability of each row's `ids`. A repeated id counts once, and -1 does not count."""
    ordered, order = ids.sort(1)
    first = ordered > torch.nn.functional.pad(ordered[:, :-1], (1, 0), value=-1).clamp_min(-1)
    return logprobs.gather(1, order).where(first, -torch.inf).logsumexp(1, keepdim=True)


def first_rows(vocab_size: int | None, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Leave out the rows with which a head is padded beyond its vocabulary."""
    return (weight, bias) if vocab_size is None else (weight[:vocab_size], None if bias is None else bias[:vocab_size])


def obstacle(outputs: tuple[str, ...], **_: Any) -> str | None:
    unknown = sorted(set(outputs).difference(_OUTPUTS))
    return f"the call asks for {', '.join(unknown)}" if unknown else None


def trials(sample: Callable[..., Tensor]) -> list[tuple[Any, ...]]:
    """Return the arguments of the calls on which `compute` is compared with TRL's function."""
    ranked = sample(5, 12).argsort(1)
    ranked[0, 2:] = -1
    common = sample(5, 8), sample(16, 8), sample(16), ranked[:, 0].contiguous(), 0.7, 8, 9.0, 1.2, _OUTPUTS
    return [(*common, None, None, None), (*common, ranked[:, :6], ranked[:, :3], 12)]
