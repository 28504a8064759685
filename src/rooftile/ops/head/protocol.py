"""The interface between the head's engine and a loss."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rooftile.ops.head.form import Form
from rooftile.ops.head.fp8 import GradientCaster
from rooftile.ops.head.projection import Chunk, Span


class Upstream(NamedTuple):
    """The incoming gradients of the first two outputs. A scalar applies to every token."""

    first: Tensor
    second: Tensor | None = None


class ChunkLoss(Protocol):
    """A loss, as a named tuple of tensors and options. Its "rows" are its results: tensors with an entry per token."""

    def form(self) -> Form: ...

    def allocate(self, like: Tensor, tokens: int) -> Any:
        """Allocate uninitialised rows. The return annotation must name their type."""

    def forward(self, chunk: Chunk) -> Any:
        """Compute per-token tensors from `chunk.logits`, without changing the logits."""

    def finish(self, span: Span, found: Any) -> Any:
        """Return the rows of a group of coupled chunks, given their concatenated results from `forward`."""

    def backward(self, chunk: Chunk, rows: Any, upstream: Upstream) -> Tensor | GradientCaster:
        """Return the gradient of `chunk.logits`, which may overwrite them. `rows` and `upstream` cover this chunk."""

    def outputs(self, rows: Any) -> tuple[Tensor | None, ...]:
        """Compute the op's outputs from the rows of all tokens."""
