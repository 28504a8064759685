"""What the engine asks of a loss."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from rooftile.ops.head.projection import Chunk, Span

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


class Upstream(NamedTuple):
    """The gradients of the first two outputs. A scalar stands for every token."""

    first: Tensor
    second: Tensor | None = None


class ChunkLoss(Protocol):
    """A named tuple of tensors and options. Its rows are a record of tensors, each with an entry for every token."""

    def form(self) -> Form: ...

    def allocate(self, like: Tensor, tokens: int) -> Any:
        """Unfilled rows. The return annotation must name their type."""

    def forward(self, chunk: "Chunk") -> Any:
        """Per-token tensors from `chunk.logits`, which it leaves as they are."""

    def finish(self, span: "Span", found: Any) -> Any:
        """The rows of some coupled chunks, given what `forward` found in them."""

    def backward(self, chunk: "Chunk", rows: Any, upstream: Upstream) -> Tensor:
        """The gradient of `chunk.logits`, which it may overwrite. `rows` and `upstream` are the chunk's own."""

    def outputs(self, rows: Any) -> tuple[Tensor | None, ...]:
        """What the op returns, from the rows of all tokens."""
