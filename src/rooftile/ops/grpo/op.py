"""`grpo_loss`: the log-probabilities' pass over the logits, and one kernel for the objective."""

from typing import Any

from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops.cross_entropy.objective import MASKED
from rooftile.ops.grpo.policy import GRPOResult, Loss, check_rule, prepare
from rooftile.ops.logprobs.op import check_tokens, from_logits, transforms
from rooftile.runtime import backends

backends.declare("grpo_loss")


def grpo_loss(
    logits: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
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
    overwrite_input: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> GRPOResult:
    """A policy-gradient loss of the GRPO family, as TRL defines it. docs/rl.md has the formulas.

    Args:
        logits: (sequences, length, classes), or length + 1 with the last position unused.
        tokens: (sequences, length), of any integer dtype.
        advantages: One for each sequence, or for each token.
        mask: Tokens count where it is not 0. Elsewhere every input may hold anything.
        old_logprobs: Of the policy that sampled the tokens. By default, this one.
        ref_logprobs: Of the reference policy, for the KL term.
        loss_type: "grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo" or "vespo".
        importance_sampling_level: "token", or "sequence" for one ratio from the mean of a sequence's log-ratios.
        beta: The KL term's weight.
        epsilon, epsilon_high: The ratio is clipped to [1 - epsilon, 1 + epsilon_high]. cispo caps it at epsilon_high.
        delta: Caps the unclipped ratio.
        use_bias_correction_kl: Multiplies each token's KL by its ratio.
        vllm_is_ratio: Weighs the policy term of each sequence or token.
        max_completion_length: In dr_grpo's divisor. By default, the length.
        normalizer: Replaces the count of kept tokens as the divisor.

    The other arguments are the parameters of sapo and vespo, and `token_logprobs`'s.
    """
    logits, shard = vocabulary.split("logits", logits, -1, process_group, vocab_start)
    tokens, advantages, mask, old_logprobs, ref_logprobs, vllm_is_ratio, normalizer = shard.locals(
        tokens=tokens, advantages=advantages, mask=mask, old_logprobs=old_logprobs, ref_logprobs=ref_logprobs,
        vllm_is_ratio=vllm_is_ratio, normalizer=normalizer,
    )  # fmt: skip
    check_tokens("logits", logits, tokens)
    options = transforms(MASKED, logit_scale, softcap, temperature)
    rule = check_rule(
        loss_type, importance_sampling_level, use_bias_correction_kl, beta, epsilon, epsilon_high, delta,
        (sapo_temperature_pos, sapo_temperature_neg), (vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg),
    )  # fmt: skip
    policy = prepare(
        logits, tokens, advantages, mask, old_logprobs, ref_logprobs, vllm_is_ratio, rule, max_completion_length,
        normalizer,
    )  # fmt: skip
    extra = "logged entropy" if return_entropy else ""
    found = from_logits(logits, policy.labels, options, extra, overwrite_input, shard)
    loss, per_token, means = Loss.apply(found.logprobs, policy, backends.select("grpo_loss", logits))
    return shard.results(policy.result(loss, per_token, means, found.logprobs, found.entropy))
