"""`linear_grpo_loss`: the head and the objective together, so that a head that trains takes three matmuls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.loss import CrossEntropy
from rooftile.ops.cross_entropy.rows import MASKED, LossRows
from rooftile.ops.grpo.arguments import Arguments
from rooftile.ops.grpo.loss import PolicyLoss
from rooftile.ops.grpo.objective import GRPOResult, Objective, Rollouts
from rooftile.ops.head import autograd as head
from rooftile.ops.head.form import Form
from rooftile.ops.head.fp8 import GradientCaster
from rooftile.ops.head.layer import checked_layer, checked_settings, with_adapter
from rooftile.ops.head.projection import Chunk, Span
from rooftile.ops.head.protocol import Upstream
from rooftile.ops.logprobs.op import LogprobsRequest, check_tokens, transforms
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.runtime import library


def linear_grpo_loss(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    lora: tuple[Any, ...] | None = None,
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
    """Compute `grpo_loss(input @ linear_weight.T + linear_bias, ...)` without holding all the logits.

    The head's arguments are `linear_cross_entropy`'s.
    """
    clip, sapo = (epsilon, epsilon_high, delta), (sapo_temperature_pos, sapo_temperature_neg)
    vespo = vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg
    objective = Objective(loss_type, importance_sampling_level, beta, use_bias_correction_kl, *clip, *sapo, *vespo)
    rollouts = Rollouts(mask, advantages, old_logprobs, ref_logprobs, vllm_is_ratio)
    arguments = Arguments(rollouts, objective, max_completion_length, normalizer)

    input, weight, bias, shard = vocabulary.split_head(input, linear_weight, linear_bias, process_group, vocab_start)
    tokens = shard.local("tokens", tokens)
    input = input[..., :-1, :] if check_tokens("input", input, tokens) else input
    layer = with_adapter(checked_layer(input, weight, bias), lora, shard)
    backend = dispatch.select("linear_grpo_loss", layer.input)
    settings = checked_settings(layer, backend, max_workspace_bytes, accum_dtype, skip_ignored)
    request = LogprobsRequest(
        backend, transforms(MASKED, logit_scale, softcap, temperature), shard, bool(return_entropy), False
    )
    policy, labels = arguments.checked(backend, layer.input, tokens, shard)
    # Three cases compute the log-probabilities first and the objective afterwards. For a frozen head that costs no
    # more. In fp16, the weight's gradient must wait for the loss scale. With a sharded vocabulary, no log-probability
    # is known before the last chunk.
    if not any(library.needs_gradients(*layer[1:])) or settings.dtype == torch.float16 or shard.group:
        return shard.results(policy.result(request.from_head(input, layer, settings, labels)))
    outputs = head.apply(_HeadLoss(request.loss(input, len(weight), labels), policy), layer, settings)
    return shard.results(policy.result(LogprobsResult(*outputs[3:]), outputs[:3]))


@head.chunk_loss("linear_grpo_loss")
class _HeadLoss(NamedTuple):
    """GRPO as a loss for the fused head.

    For each token it keeps cross entropy's results, and the objective's derivative by the log-probability.
    """

    surprise: CrossEntropy
    policy: PolicyLoss

    def form(self) -> Form:
        kept, objective = self.policy.rollouts.mask, self.policy.objective
        assert kept is not None
        coupled = objective.importance_sampling_level == "sequence" or objective.loss_type == "vespo"
        return Form(kept, "sequence" if coupled else "token")

    def allocate(self, like: Tensor, tokens: int) -> tuple[LossRows, Tensor]:
        rows = self.surprise.allocate(like, tokens)
        return rows, rows.losses.new_empty(tokens)

    def forward(self, chunk: Chunk) -> Any:
        return self.surprise.forward(chunk)

    def finish(self, span: Span, found: LossRows) -> tuple[LossRows, Tensor]:
        # Log-probabilities outside this span stay 0, which makes only their own, unused derivatives wrong.
        logprobs = found.losses.new_zeros(self.policy.rollouts.advantages.shape)
        logprobs.view(-1)[span.place] = 0 - found.losses
        return found, span.take(self.policy.terms(logprobs).slopes.view(-1))

    def backward(self, chunk: Chunk, rows: tuple[LossRows, Tensor], upstream: Upstream) -> Tensor | GradientCaster:
        return self.surprise.backward(chunk, rows[0], Upstream(rows[1] * (upstream.first / -self.policy.divisor)))

    def outputs(self, rows: tuple[LossRows, Tensor]) -> tuple[Tensor | None, ...]:
        shape, (losses, _, entropies, _) = self.policy.rollouts.advantages.shape, rows[0]
        logprobs = 0 - losses.view(shape)
        reduced = self.policy.reduce(self.policy.terms(logprobs))
        return *reduced, logprobs, None if entropies is None else entropies.view(shape).clone()
