"""What the divergences return when asked for more than the loss."""

from dataclasses import dataclass

from torch import Tensor

from rooftile.runtime.library import record


@record
@dataclass(frozen=True)
class DivergenceResult:
    """The loss and the student's entropy. Only `loss` is differentiable."""

    loss: Tensor
    #: The student's entropy at each token, at the temperature, in nats. It is 0 for a masked or ignored token.
    entropy: Tensor
