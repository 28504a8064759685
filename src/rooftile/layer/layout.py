"""The layout of one call's tokens: which of them the layers compute, and which keys each one attends to."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.layer import packing
from rooftile.layer.packing import Document
from rooftile.layer.survey import Survey
from rooftile.ops.attention import forest
from rooftile.ops.attention.reach import Reach
from rooftile.runtime.library import reshape_unshared
from rooftile.runtime.tiling import next_power_of_2

_FEWEST_BOUNDS = 16


class Layout(NamedTuple):
    """How the layers get their tokens: either the batch as it is, or some of its tokens packed into one row."""

    #: The batch's rows and length.
    shape: tuple[int, int]
    reach: Reach
    #: The count of packed tokens, and the row's length including any filler. Both are 0 if nothing is packed.
    tokens: int = 0
    size: int = 0
    #: Each packed token's index in the flattened batch. None means every token, in order.
    places: Tensor | None = None
    #: If rows share prefixes, this gives the packed token for each position of the flattened batch. A position that was
    #: left out has the value `tokens`.
    sources: Tensor | None = None
    #: The packed row's documents, kept on the host.
    documents: Sequence[Document] = ()

    @staticmethod
    def of(survey: Survey, documents: Sequence[Document], device: torch.device) -> "Layout":
        places, table, sources = packing.places(documents), None, None
        ends = [0, 0, *itertools.accumulate(x.size for x in documents), len(places)]
        bounds, present = torch.tensor(ends, dtype=torch.int32, device="cpu"), survey.present.ravel()[places]
        if packing.is_shared(documents):
            table = forest.from_parents(bounds.new_tensor([x.parent for x in documents]), bounds)
            sources = packing.sources(documents, survey.present.size)
        reach = bounds, bounds.new_tensor([len(documents) + 2]), None if present.all() else present[None], table
        rows, length = survey.present.shape
        sent = [None if x is None else sent_to(device, x) for x in (places, sources, *reach)]
        return Layout(
            (rows, length), Reach(True, None, *sent[2:]), len(places), len(places), sent[0], sent[1], documents
        )

    def sizes_and_parents(self) -> tuple[list[int], list[int] | None]:
        """Return each document's size, and its parent if known. If the bounds are only on the device, this syncs."""
        if self.documents:
            return [x.size for x in self.documents], [x.parent for x in self.documents]
        if self.reach.bounds is None:
            return [self.shape[1]] * self.shape[0], None
        return [size for size in self.reach.bounds.diff().tolist() if size], None

    def pack(self, x: Tensor) -> Tensor:
        """Turn (batch or 1, length, ...) into (1, size, ...), with zeros as filler."""
        x = x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)
        x = x if self.places is None else x.index_select(0, self.places.to(x.device))
        filled = x if self.size == self.tokens else F.pad(x, (0, 0) * (x.dim() - 1) + (0, self.size - self.tokens))
        return filled[None]

    def unpack(self, x: Tensor) -> Tensor:
        """Undo `pack`, with zeros for the tokens that it left out."""
        rows = x.flatten(0, 1) if self.size == self.tokens else x.flatten(0, 1)[: self.tokens]
        shape = *self.shape, *x.shape[2:]
        if self.sources is not None:
            # Unlike indexing, `F.embedding` sums a shared token's gradients without atomics.
            table = F.pad(rows.reshape(self.tokens, -1), (0, 0, 0, 1))
            return reshape_unshared(F.embedding(self.sources.to(x.device), table, self.tokens), shape)
        if self.places is not None:
            batch = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[2:])
            return reshape_unshared(batch.index_copy_(0, self.places.to(x.device), rows), shape)
        return torch.unflatten(rows, 0, self.shape)

    def filled_to(self, size: int, device: torch.device) -> "Layout":
        """Pack the tokens into one row, padded to `size`.

        The attention pattern's tensors are padded too, so that their shapes depend on little but that size.
        """
        (rows, length), (_, _, bounds, documents, present, table) = self.shape, self.reach
        count = self.tokens or rows * length
        if bounds is None:
            bounds = torch.arange(-length, count + 2 * length, length, dtype=torch.int32, device=device).clamp(0, count)
            documents = bounds.new_full((1,), rows + 2)
        assert documents is not None
        # The last document attends to nothing, and nothing attends to it. It grows to hold the filler.
        room = min(max(_FEWEST_BOUNDS, next_power_of_2(len(bounds))), size + 3)
        bounds = F.pad(bounds, (0, room - len(bounds))).where(torch.arange(room, device=device) < documents, size)
        present = None if present is None else F.pad(present.reshape(1, count), (0, size - count))
        table = None if table is None else F.pad(table, (0, 0, 0, room - 1 - len(table)))
        return self._replace(reach=Reach(True, None, bounds, documents, present, table), tokens=count, size=size)


def sent_to(device: torch.device, values: Any) -> Tensor:
    """Copy an array or a CPU tensor to the device, without waiting for the device."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=True)
