"""The predicted inputs of a step's micro-batches, and joining several micro-batches into one batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Tokens(NamedTuple):
    """The arguments of a decoder that have an entry for each token."""

    input_ids: Tensor
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None

    def is_like(self, other: "Tokens") -> bool:
        """Whether the two can be rows of one batch."""
        shapes = all(x is None or (x.dim() == 2 and x.shape == self.input_ids.shape and x.numel()) for x in self)
        return shapes and [x is None for x in self] == [x is None for x in other]


class MicroBatch(NamedTuple):
    tokens: Tokens
    #: Labels in the tokens' shape. All that matters is which are -100. With None, any real token may have a label.
    labels: Tensor | None = None
    #: For each row, whether its loss will have no gradient. None if all rows may have one.
    idle: list[bool] | None = None

    def foresaw(self, tokens: Tokens, labels: Sequence[Tensor]) -> bool:
        """Whether a call has these very tokens, and no label that was not expected."""
        pairs: list[Any] = [(a, b) for a, b in zip(self.tokens, tokens, strict=True) if a is not b]
        labels = [] if self.labels is None else [x for x in labels if x is not self.labels]
        if any(a is None or b is None or a.shape != b.shape for a, b in [*pairs, *((self.labels, x) for x in labels)]):
            return False
        device = tokens.input_ids.device
        faults = [a.to(device) != b.to(device) for a, b in pairs]
        faults += [(x.to(device) != -100) & (self.labels.to(device) == -100) for x in labels]  # type: ignore[union-attr]
        return not (faults and torch.stack(faults).any())


def joined(group: Sequence[MicroBatch], device: torch.device, reads_all: bool) -> tuple[Tokens, Tensor | None]:
    """Return all the tokens and labels, padded on the right. With `reads_all`, every given position gets a label."""
    ones = [torch.ones_like(x.tokens.input_ids) for x in group]
    ids, masks, positions = ([x.tokens[i] for x in group] for i in range(len(Tokens._fields)))
    # A mask would hide the documents that the positions mark. Such rows need none, since padding follows their end.
    masks = list(ones) if masks[0] is None and positions[0] is None else masks
    length = max(x.shape[1] for x in ones)
    positions = [x if x is None else torch.cat([x, _one_document(x, length)], 1) for x in positions]
    tokens = Tokens._make(_stacked(column, device, 0) for column in (ids, masks, positions))
    return tokens, _stacked(ones if reads_all else [x.labels for x in group], device, -100)


def _one_document(positions: Tensor, length: int) -> Tensor:
    """Return positions that make each row's padding one document.

    With zeros, each padded token would begin a document, and a recurrent mixer would keep a state for each.
    """
    return torch.arange(length - positions.shape[1]).to(positions).expand(len(positions), -1)


def _stacked(tensors: Sequence[Any], device: torch.device, fill: int) -> Tensor | None:
    if any(x is None for x in tensors):
        return None
    length = max(x.shape[1] for x in tensors)
    return torch.cat([F.pad(x.to(device), (0, length - x.shape[1]), value=fill) for x in tensors])
