"""What a loss tells the engine of itself."""

from typing import Literal, NamedTuple

from torch import Tensor

#: The tokens that must all have their `forward` before any can have its `backward`.
Coupling = Literal["token", "sequence", "batch"]


class Form(NamedTuple):
    """What decides how a loss is cut into chunks, and when its gradients can be formed."""

    #: (sequences, tokens). The other tokens get no gradient, and zeros for their rows.
    kept: Tensor
    coupling: Coupling = "token"
    #: Whether the first output has a value for each token, and is not a scalar.
    per_token: bool = False
    #: How many of the outputs get gradients: 1, or 2 where the second is per token.
    differentiable: int = 1
    #: What a scalar output's sum is divided by.
    divisor: Tensor | None = None
    #: The bytes that the loss holds beside each logit, which count towards the workspace.
    bytes_beside: int = 0
    #: Whether a per-token output has several values for each token, so that no one factor scales its gradients.
    several: bool = False
    #: The ranks that share the classes and meet at every chunk, so that all must cut the same chunks.
    lockstep: str = ""
