"""How a loss describes itself to the head's engine."""

from typing import Literal, NamedTuple

from torch import Tensor

#: The tokens that must all have their `forward` before any can have its `backward`.
Coupling = Literal["token", "sequence", "batch"]


class Form(NamedTuple):
    """The properties of a loss that decide how its tokens are chunked, and when its gradients can be computed."""

    #: A (sequences, tokens) mask of the non-ignored tokens. The others get no gradient, and zeros as their results.
    kept: Tensor
    coupling: Coupling = "token"
    #: Whether the first output has a value for each token, and is not a scalar.
    per_token: bool = False
    #: How many of the outputs get gradients: 1, or 2 where the second is per token.
    differentiable: int = 1
    #: The divisor of a scalar output's sum over the tokens.
    divisor: Tensor | None = None
    #: The bytes that the loss holds beside each logit, which count towards the workspace.
    bytes_beside: int = 0
    #: Whether a per-token output has several values for each token, so that no one factor scales its gradients.
    several: bool = False
    #: The process group whose ranks share the classes and communicate at every chunk, and so must cut the same chunks.
    lockstep: str = ""
