"""The GRPO objective's inputs, as its reference and its kernels take them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from rooftile.runtime import library

LossType = Literal["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]
LOSS_TYPES = get_args(LossType)


@library.record
@dataclass(frozen=True)
class GRPOResult:
    """The loss and its statistics. Only `loss` is differentiable. The per-token fields are 0 where masked."""

    loss: Tensor
    per_token_loss: Tensor
    logprobs: Tensor
    #: Each token's entropy, or None unless `return_entropy` is set.
    entropy: Tensor | None
    #: The mean KL over unmasked tokens, not multiplied by beta. None when beta is 0.
    kl: Tensor | None
    #: The fraction of unmasked tokens that were clipped.
    clip_ratio: Tensor


class Rollouts(NamedTuple):
    """Data about the sampled tokens. Once checked, each tensor is (sequences, tokens), with any strides."""

    mask: Tensor | None
    advantages: Tensor
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    vllm_is_ratio: Tensor | None = None


class Objective(NamedTuple):
    """The keywords of `grpo_loss` that make up a token's loss."""

    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    def ratio_bounds(self) -> tuple[float, float]:
        """Return the lower and upper clipping bounds of the importance ratio. cispo uses only the upper one."""
        if self.loss_type == "cispo":
            return 1 - self.epsilon, 5.0 if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    def averages_sequences(self) -> bool:
        """Whether a sequence's loss is the mean of its tokens', and not their sum."""
        return self.loss_type in ("grpo", "sapo")


class Terms(NamedTuple):
    """The objective's results, as each back end fills them."""

    losses: Tensor
    #: The gradient of each sequence's loss, by its tokens' log-probabilities.
    slopes: Tensor
    #: (sequences, 3): the loss, the sum of KL, and the count of clipped tokens.
    sums: Tensor
