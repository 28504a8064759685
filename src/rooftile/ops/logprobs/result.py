"""What the log-probability ops return."""

from dataclasses import dataclass

from torch import Tensor

from rooftile.runtime.library import record


@record
@dataclass(frozen=True)
class LogprobsResult:
    """Both are differentiable, shaped like the tokens, and 0 where a token is ignored."""

    logprobs: Tensor
    #: In nats, or None unless asked for.
    entropy: Tensor | None
