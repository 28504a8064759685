"""One call's tokens: which of them the layers compute, and which keys each one sees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.attention.reach import Reach
from rooftile.runtime.tiling import next_power_of_2


class Padding(NamedTuple):
    #: (batch, length): in each row, the span from the first position that matters to the last.
    kept: Tensor
    kept_count: int
    real_count: int
    #: How far any position lies from the last real token, at most. With none before it, that counts as the length.
    widest_gap: int
    #: The same, among the positions that bear on a label.
    labelled_gap: int


def survey(present: Tensor, labels: Sequence[Tensor]) -> Padding:
    """This is a padded step's one wait for the device."""
    labelled, length = torch.zeros_like(present), present.shape[1]
    for x in labels:
        if x.shape == present.shape:
            labelled |= x.to(present.device) != -100
    # A padded position matters if a label or a real token is predicted from it.
    labelled |= F.pad(labelled[:, 1:], (0, 1))
    needed = labelled | present | F.pad(present[:, 1:], (0, 1))
    needed[:, 0] |= ~needed.any(1)
    positions = torch.arange(length, device=present.device)
    first, last = positions.where(needed, length).amin(1, True), positions.where(needed, 0).amax(1, True)
    kept = (first <= positions) & (positions <= last)
    gaps = positions - positions.where(present, -length).cummax(1).values
    return Padding(kept, *torch.stack([kept.sum(), present.sum(), gaps.max(), (gaps * labelled).max()]).tolist())


class Layout(NamedTuple):
    """The layers get either the batch as it is, or some of its tokens packed into one row."""

    #: The batch's rows and length.
    shape: tuple[int, int]
    reach: Reach
    #: The count of packed tokens, and the row's length, which filler may make greater. Both are 0 if nothing is packed.
    tokens: int = 0
    size: int = 0
    #: Each packed token's place in the flattened batch. None stands for all of them.
    places: Tensor | None = None

    def pack(self, x: Tensor) -> Tensor:
        """Turn (batch or 1, length, ...) into (1, size, ...), with zeros as filler."""
        x = x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)
        x = x if self.places is None else x.index_select(0, self.places.to(x.device))
        return (x if self.size == self.tokens else F.pad(x, (0, 0) * (x.dim() - 1) + (0, self.size - self.tokens)))[
            None
        ]

    def unpack(self, x: Tensor) -> Tensor:
        """Undo `pack`, with zeros for the tokens that it left out."""
        rows = x.flatten(0, 1) if self.size == self.tokens else x.flatten(0, 1)[: self.tokens]
        if self.places is not None:
            batch = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[2:])
            rows = batch.index_copy_(0, self.places.to(x.device), rows)
        return torch.unflatten(rows, 0, self.shape)

    def without_padding(self, padding: Padding) -> "Layout":
        """Pack one span of each row. A hole within a span stays, so that windows keep their width."""
        (kept, count, real, *_), present = padding, self.reach.present
        assert present is not None
        index = kept.flatten().argsort(stable=True, descending=True)[:count]
        bounds = F.pad(F.pad(kept.sum(1).cumsum(0).int(), (2, 0)), (0, 1), value=count)
        holes = None if real == count else present.flatten()[index][None]
        return Layout(
            self.shape, Reach(True, None, bounds, bounds.new_full((1,), len(kept) + 2), holes), count, count, index
        )

    def filled_to(self, size: int, device: torch.device) -> "Layout":
        """Pack the tokens into a row of this size. The shapes of its reach then depend on little but that size."""
        (rows, length), (_, _, bounds, documents, present, _) = self.shape, self.reach
        count = self.tokens or rows * length
        if bounds is None:
            bounds = torch.arange(-length, count + 2 * length, length, dtype=torch.int32, device=device).clamp(0, count)
            documents = bounds.new_full((1,), rows + 2)
        assert documents is not None
        # The last document sees nothing and is never seen. It grows to hold the filler.
        room = min(max(_FEWEST_BOUNDS, next_power_of_2(len(bounds))), size + 3)
        bounds = F.pad(bounds, (0, room - len(bounds))).where(torch.arange(room, device=device) < documents, size)
        present = None if present is None else F.pad(present.reshape(1, count), (0, size - count))
        return Layout(self.shape, Reach(True, None, bounds, documents, present), count, size, self.places)


_FEWEST_BOUNDS = 16
