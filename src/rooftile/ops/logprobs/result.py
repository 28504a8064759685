"""What the log-probability ops return."""

from dataclasses import dataclass

from torch import Tensor

from rooftile.runtime.library import record


@record
@dataclass(frozen=True)
class LogprobsResult:
    """Per-token results, which are 0 where a token is ignored. Only `logprobs` and `entropy` are differentiable."""

    logprobs: Tensor
    #: The entropy in nats, or None unless requested.
    entropy: Tensor | None
    #: The mean of each position's transformed logits, and the log of the sum of its squared probabilities. Each is None
    #: unless requested.
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
