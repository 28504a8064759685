"""A host-side summary of a batch's tokens. One copy from the device brings all that is needed to lay them out."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.layer.arrays import Flags, Integers, np

#: The start and the end of some adjacent tokens, in the flattened batch.
Span = tuple[int, int]


class Survey(NamedTuple):
    """What the host knows of each position in a batch. Each array is (rows, length)."""

    present: Flags
    #: The positions that have a label or come just before one, if there are labels.
    labelled: Flags | None = None
    #: A key that is equal for tokens with the same id, position and mask value. It is None if the ids are unknown.
    identities: Integers | None = None
    #: A number that changes where a row's next document begins, if the rows are packed.
    documents: Integers | None = None

    def part(self, rows: slice | Flags, length: int) -> "Survey":
        return Survey._make(None if x is None else x[rows, :length] for x in self)

    def all_spans(self) -> list[Span]:
        begins = np.zeros_like(self.present)
        begins[:, :1] = True
        if self.documents is not None:
            begins[:, 1:] = self.documents[:, 1:] != self.documents[:, :-1]
        starts = np.flatnonzero(begins).tolist()
        return list(zip(starts, [*starts[1:], begins.size], strict=False))

    def needed_spans(self, only_labels_are_read: bool = True, from_start: bool = False) -> list[Span]:
        """Return the span of each row that must be computed.

        Padding inside a span stays, so that sliding windows keep their width.
        """
        (rows, length), labelled = self.present.shape, self.labelled
        # A padded position matters if a label may be predicted from it.
        needed = self.present if labelled is not None and only_labels_are_read else _and_previous(self.present)
        needed = needed | (False if labelled is None else labelled)
        needed[:, 0] |= ~needed.any(1) | from_start
        origins = np.arange(rows) * length
        starts, stops = origins + needed.argmax(1), origins + length - needed[:, ::-1].argmax(1)
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def widest_gaps(self) -> tuple[int, int]:
        """Return the greatest distance back to a real token: from any position, and from a labelled position."""
        positions = np.arange(length := self.present.shape[1])
        gaps = positions - np.maximum.accumulate(np.where(self.present, positions, -length), 1)
        return int(gaps.max()), 0 if self.labelled is None else int((gaps * self.labelled).max())


def _and_previous(marked: Flags) -> Flags:
    widened = marked.copy()
    widened[:, :-1] |= marked[:, 1:]
    return widened


class Fetch:
    """The copy of a `Survey` from the device. With `waits` it blocks at once, and otherwise when `survey` is read."""

    def __init__(self, shape: tuple[int, int], labels: Sequence[Tensor], waits: bool, **columns: Tensor | None) -> None:
        """The columns are any of `present`, `ids`, `positions` and `documents`. They are broadcast to the shape."""
        given = {name: x for name, x in columns.items() if x is not None}
        tensors = [*given.values(), *(x for x in labels if x.shape == shape)]
        self._names, device = list(given), tensors[0].device
        self._copy = torch.stack([x.to(device).expand(shape) for x in tensors]).to("cpu", non_blocking=not waits)
        is_here = waits or device.type == "cpu"
        self._arrived = None if is_here else torch.accelerator.current_stream(device).record_event()

    @cached_property
    def survey(self) -> Survey:
        if self._arrived is not None:
            self._arrived.synchronize()
        planes = self._copy.long().numpy()
        found, labels = dict(zip(self._names, planes, strict=False)), planes[len(self._names) :]
        present = found["present"] != 0 if "present" in found else np.ones(planes.shape[1:], np.bool_)
        identities = None
        if "ids" in found:
            identities = found["ids"] + ((2 * found.get("positions", np.arange(planes.shape[2])) + present) << 32)
        labelled = _and_previous((labels != -100).any(0)) if len(labels) else None
        return Survey(present, labelled, identities, found.get("documents"))
