"""`grpo_loss`: the log-probabilities' pass over the logits, and one kernel for the objective."""

from typing import Any

from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.rows import MASKED
from rooftile.ops.grpo.arguments import Arguments
from rooftile.ops.grpo.objective import GRPOResult, Objective, Rollouts
from rooftile.ops.logprobs.op import LogprobsRequest, check_tokens, transforms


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
    """Compute a policy-gradient loss of the GRPO family, as TRL defines it. docs/rl.md has the formulas.

    Args:
        logits: (sequences, length, classes), or length + 1 with the last position unused.
        tokens: (sequences, length), of any integer dtype.
        advantages: One for each sequence, or for each token.
        mask: Tokens count where it is not 0. Elsewhere every input may hold anything.
        old_logprobs: Log-probabilities under the policy that sampled the tokens. The default is the current policy.
        ref_logprobs: Log-probabilities under the reference policy, for the KL term.
        loss_type: "grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo" or "vespo".
        importance_sampling_level: "token", or "sequence" for one ratio from the mean of a sequence's log-ratios.
        beta: The KL term's weight.
        epsilon, epsilon_high: The ratio is clipped to [1 - epsilon, 1 + epsilon_high]. cispo caps it at epsilon_high.
        delta: Caps the unclipped ratio.
        use_bias_correction_kl: Multiplies each token's KL by its ratio.
        vllm_is_ratio: Weighs the policy term of each sequence or token.
        max_completion_length: The length in dr_grpo's divisor. The default is the length of `tokens`.
        normalizer: Replaces the count of unmasked tokens as the divisor.

    The other arguments are the parameters of sapo and vespo, and those of `token_logprobs`.
    """
    clip, sapo = (epsilon, epsilon_high, delta), (sapo_temperature_pos, sapo_temperature_neg)
    vespo = vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg
    objective = Objective(loss_type, importance_sampling_level, beta, use_bias_correction_kl, *clip, *sapo, *vespo)
    rollouts = Rollouts(mask, advantages, old_logprobs, ref_logprobs, vllm_is_ratio)
    arguments = Arguments(rollouts, objective, max_completion_length, normalizer)

    logits, shard = vocabulary.split("logits", logits, -1, process_group, vocab_start)
    tokens = shard.local("tokens", tokens)
    check_tokens("logits", logits, tokens)
    backend, options = dispatch.select("grpo_loss", logits), transforms(MASKED, logit_scale, softcap, temperature)
    policy, labels = arguments.checked(backend, logits, tokens, shard)
    request = LogprobsRequest(backend, options, shard, bool(return_entropy), False)
    return shard.results(policy.result(request.from_logits(logits, labels, overwrite_input)))
