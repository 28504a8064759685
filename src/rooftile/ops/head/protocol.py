"""What the engine asks of a loss."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rooftile.ops.head.form import Form
from rooftile.ops.head.projection import Chunk, Span


class Upstream(NamedTuple):
    """The gradients of the first two outputs. A scalar stands for every token."""

    first: Tensor
    second: Tensor | None = None


class ChunkLoss(Protocol):
    """A named tuple of tensors and options. Its rows are a record of tensors, each with an entry for every token."""

    def form(self) -> Form: ...

    def allocate(self, like: Tensor, tokens: int) -> Any:
        """Unfilled rows. The return annotation must name their type."""

    def forward(self, chunk: Chunk) -> Any:
        """Per-token tensors from `chunk.logits`, which it leaves as they are."""

    def finish(self, span: Span, found: Any) -> Any:
        """The rows of some coupled chunks, given what `forward` found in them."""

    def backward(self, chunk: Chunk, rows: Any, upstream: Upstream) -> Tensor:
        """The gradient of `chunk.logits`, which it may overwrite. `rows` and `upstream` are the chunk's own."""

    def outputs(self, rows: Any) -> tuple[Tensor | None, ...]:
        """What the op returns, from the rows of all tokens."""
