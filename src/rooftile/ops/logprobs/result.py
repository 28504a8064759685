"""What the log-probability ops return."""

from dataclasses import dataclass

from torch import Tensor

from rooftile.runtime.library import record


@record
@dataclass(frozen=True)
class LogprobsResult:
    """All are shaped like the tokens, and 0 where a token is ignored. The first two are differentiable."""

    logprobs: Tensor
    #: In nats, or None unless asked for.
    entropy: Tensor | None
    #: The mean of each position's transformed logits, and the log of the sum of its squared probabilities. Likewise.
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
