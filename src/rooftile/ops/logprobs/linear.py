"""`linear_token_logprobs`: per-token `linear_cross_entropy`, negated."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.head.layer import checked_layer, checked_settings, with_adapter
from rooftile.ops.logprobs.op import LogprobsRequest, check_tokens, transforms
from rooftile.ops.logprobs.result import LogprobsResult


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    *,
    linear_bias: Tensor | None = None,
    lora: tuple[Any, ...] | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_mean_logits: bool = False,
    return_log_sum_sq_probs: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> LogprobsResult:
    """Compute `token_logprobs(input @ linear_weight.T + linear_bias, tokens)` without holding all the logits.

    The head's arguments are `linear_cross_entropy`'s.
    """
    input, weight, bias, shard = vocabulary.split_head(input, linear_weight, linear_bias, process_group, vocab_start)
    tokens = shard.local("tokens", tokens)
    input = input[..., :-1, :] if check_tokens("input", input, tokens) else input
    layer = with_adapter(checked_layer(input, weight, bias), lora, shard)
    backend = dispatch.select("linear_token_logprobs", layer.input)
    settings = checked_settings(layer, backend, max_workspace_bytes, accum_dtype, skip_ignored)
    options, entropy = transforms(ignore_index, logit_scale, softcap, temperature), bool(return_entropy)
    request = LogprobsRequest(
        backend, options, shard, entropy, entropy, bool(return_mean_logits), bool(return_log_sum_sq_probs)
    )
    return shard.results(request.from_head(input, layer, settings, tokens))
