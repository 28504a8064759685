"""What the divergences return when asked for more than the loss."""

from dataclasses import dataclass

from torch import Tensor

from rooftile.runtime.library import record


@record
@dataclass(frozen=True)
class DivergenceResult:
    """Only `loss` is differentiable."""

    loss: Tensor
    #: The student's at each token, at the temperature, in nats. It is 0 where a token is not kept.
    entropy: Tensor
