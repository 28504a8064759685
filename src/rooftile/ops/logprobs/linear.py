"""`linear_token_logprobs`: per-token `linear_cross_entropy`, negated."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import head
from rooftile.ops.cross_entropy import linear
from rooftile.ops.logprobs.op import check_tokens, per_token, result, transforms
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.runtime import backends

backends.declare("linear_token_logprobs")


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> LogprobsResult:
    """`token_logprobs(input @ linear_weight.T + linear_bias, tokens)`, without holding all the logits.

    The head's arguments are `linear_cross_entropy`'s.
    """
    input, linear_weight, linear_bias, shard = vocabulary.split_head(
        input, linear_weight, linear_bias, process_group, vocab_start
    )
    tokens = shard.local("tokens", tokens)
    input = input[..., :-1, :] if check_tokens("input", input, tokens) else input
    hidden, linear_weight, linear_bias, settings = head.prepare(
        input, linear_weight, linear_bias, max_workspace_bytes, accum_dtype, skip_ignored
    )
    options = transforms(ignore_index, logit_scale, softcap, temperature)
    objective = per_token(input, len(linear_weight), tokens, options, "entropy" if return_entropy else "", shard)
    outputs = linear.apply(hidden, linear_weight, linear_bias, objective, settings)
    return shard.results(result(objective, tokens.shape, *outputs))
