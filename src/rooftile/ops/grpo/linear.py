"""`linear_grpo_loss`: the head and the objective together, so that a head that trains takes three matmuls."""

import bisect
import itertools
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import head
from rooftile.ops.cross_entropy import linear
from rooftile.ops.cross_entropy.chunks import Pass, scale_formed
from rooftile.ops.cross_entropy.objective import MASKED, Objective, Options, RowOutputs, Upstream
from rooftile.ops.grpo.policy import Batch, GRPOResult, Loss, Policy, Rule, allocate, check_rule, prepare
from rooftile.ops.logprobs.op import check_tokens, per_token, result, transforms
from rooftile.runtime import backends, library

backends.declare("linear_grpo_loss")


def linear_grpo_loss(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    loss_type: str = "dapo",
    importance_sampling_level: str = "token",
    temperature: float = 1.0,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = True,
    vllm_is_ratio: Tensor | None = None,
    max_completion_length: int | None = None,
    normalizer: float | Tensor | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> GRPOResult:
    """`grpo_loss(input @ linear_weight.T + linear_bias, ...)`, without holding all the logits.

    The head's arguments are `linear_cross_entropy`'s.
    """
    input, linear_weight, linear_bias, shard = vocabulary.split_head(
        input, linear_weight, linear_bias, process_group, vocab_start
    )
    tokens, advantages, mask, old_logprobs, ref_logprobs, vllm_is_ratio, normalizer = shard.locals(
        tokens=tokens, advantages=advantages, mask=mask, old_logprobs=old_logprobs, ref_logprobs=ref_logprobs,
        vllm_is_ratio=vllm_is_ratio, normalizer=normalizer,
    )  # fmt: skip
    input = input[..., :-1, :] if check_tokens("input", input, tokens) else input
    hidden, linear_weight, linear_bias, settings = head.prepare(
        input, linear_weight, linear_bias, max_workspace_bytes, accum_dtype, skip_ignored
    )
    options = transforms(MASKED, logit_scale, softcap, temperature)
    rule = check_rule(
        loss_type, importance_sampling_level, use_bias_correction_kl, beta, epsilon, epsilon_high, delta,
        (sapo_temperature_pos, sapo_temperature_neg), (vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg),
    )  # fmt: skip
    policy = prepare(
        hidden, tokens, advantages, mask, old_logprobs, ref_logprobs, vllm_is_ratio, rule, max_completion_length,
        normalizer,
    )  # fmt: skip
    extra = "logged entropy" if return_entropy else ""
    objective = per_token(input, len(linear_weight), policy.labels, options, extra, shard)
    operands, backend = (hidden, linear_weight, linear_bias), backends.select("linear_grpo_loss", hidden)
    needs = head.needed(*operands)
    # A frozen head is as cheap with per-token outputs, and in fp16 a weight's gradient must wait for the loss scale.
    # Sharded, no token's log-probability is known before the last chunk.
    if not any(needs[1:]) or hidden.dtype == torch.float16 or shard.group:
        found = result(objective, tokens.shape, *linear.apply(*operands, objective, settings))
        loss, terms, means = Loss.apply(found.logprobs, policy, backend)
        return shard.results(policy.result(loss, terms, means, found.logprobs, found.entropy))
    loss, terms, means, logprobs, entropy = _LinearGRPO.apply(*operands, policy, objective, settings, needs, backend)
    return shard.results(policy.result(loss, terms, means, logprobs, entropy.view(tokens.shape) if extra else None))


class _LinearGRPO(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        policy: Policy,
        objective: Objective,
        settings: head.Settings,
        needs: list[bool],
        backend: str,
    ) -> tuple[Tensor, ...]:
        saved = hidden, linear_weight, bias, objective.labels, policy.divisor, *policy.batch
        ctx.save_for_backward(*saved)
        ctx.needs, ctx.backend = needs, backend
        ctx.options = needs, objective.extra, backend, *settings, *objective.options[2:4], *policy.rule
        logprobs, entropy, *formed = _head_pass(*saved, *ctx.options)
        ctx.formed = formed
        loss, terms, means, _ = policy.evaluate(logprobs, backend)
        ctx.mark_non_differentiable(terms, means, logprobs, entropy)
        return loss, terms, means, logprobs, entropy

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor, *_: Tensor) -> library.Gradients:
        formed = _head_pass(*saved, *ctx.options)[2:] if ctx.formed is None else ctx.formed
        if not torch.compiler.is_compiling():
            # They are scaled in place and handed over, so a repeated backward computes them anew.
            ctx.formed = None
        return *library.only_needed(scale_formed(formed, ctx.needs, grad, ctx.backend), ctx.needs), *(None,) * 5


def _allocate(hidden: Tensor, linear_weight: Tensor, *args: Any) -> tuple[Tensor, ...]:
    kept, needs, extra = args[3], args[8], args[9]
    rows = RowOutputs.allocate(hidden, hidden.shape[0], extra)
    return rows.losses.new_empty(kept.shape), rows.extra, *head.allocate_gradients(hidden, linear_weight, needs)


@library.register("linear_grpo_loss", _allocate)
def _head_pass(
    hidden: Tensor, linear_weight: Tensor, bias: Tensor | None, labels: Tensor, divisor: Tensor,
    kept: Tensor, advantages: Tensor, old: Tensor | None, ref: Tensor | None, ratio: Tensor | None,
    needs: list[bool], extra: str, backend: str,
    max_workspace_bytes: int | None, accumulate_wide: bool, skip_ignored: bool,
    logit_scale: float, softcap: float | None,
    loss_type: str, sequence_level: bool, correct_kl: bool, beta: float, low: float, high: float, delta: float | None,
    pos: float, neg: float, lambda_pos: float, lambda_neg: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The log-probabilities, the entropies and the loss's gradients."""
    batch = Batch(kept, advantages, old, ref, ratio)
    settings = head.Settings(max_workspace_bytes, accumulate_wide, skip_ignored)
    rule = Rule(loss_type, sequence_level, correct_kl, beta, low, high, delta, pos, neg, lambda_pos, lambda_neg)
    layer = head.Head(hidden, linear_weight, bias, kept, needs, settings, per_token=False)
    groups = layer.group_by_sequence() if rule.couples_tokens() else [[span] for span in layer.spans]
    chunks = Pass(layer, labels, None, Options(MASKED, 0.0, logit_scale, softcap), extra, not extra, backend)
    logprobs, ends = chunks.rows.losses.new_zeros(kept.shape), list(itertools.accumulate(layer.lengths))
    terms, slope, sums = allocate(logprobs)
    for spans in groups:
        chunks.forward(spans)
        visited = slice(spans[0].start, spans[-1].stop)
        place = layer.place(visited)
        logprobs.view(-1)[place] = 0 - chunks.rows.losses[visited]
        # The sequences that these tokens belong to. One that is cut short gives wrong slopes only beyond the cut.
        own = slice(bisect.bisect_right(ends, visited.start), bisect.bisect_left(ends, visited.stop) + 1)
        backends.load(__package__, backend).grpo_objective(
            logprobs[own], *(x if x is None else x[own] for x in batch), *rule, terms[own], slope[own], sums[own]
        )
        chunks.backward(spans, Upstream(slope.view(-1)[place] / -divisor))
    return logprobs, chunks.results().extra, *layer.gradients()
