"""Counts the non-ignored labels asynchronously, starting long before the head runs.

If the head itself counted them, the host would wait for the result until the device had run out of work.
"""

import torch
from torch import Tensor

from rooftile.ops.head import projection
from rooftile.runtime.devices import is_capturing

_IGNORED = -100


class Census:
    def __init__(self, labels: Tensor, first: int) -> None:
        """Start counting the labels from position `first` of each row."""
        self._labels, self._version, self._first = labels, labels._version, first
        self._count = (labels[..., first:] != _IGNORED).sum().to("cpu", non_blocking=True)
        self._arrived = None if labels.is_cpu else torch.accelerator.current_stream(labels.device).record_event()

    def is_of(self, labels: Tensor, first: int, ignore_index: int) -> bool:
        same = labels is self._labels and labels._version == self._version
        return same and (first, ignore_index) == (self._first, _IGNORED)

    def count(self) -> int:
        if self._arrived is not None:
            self._arrived.synchronize()
        return int(self._count)


def begun(labels: object, first: int, weight_size: int) -> Census | None:
    """Start a count, or return None if the head will not use one, or if a change to the labels would go unnoticed."""
    if type(labels) is not Tensor or not labels.dim():
        return None
    if labels.is_meta or labels.is_inference() or is_capturing(labels.device):
        return None
    return Census(labels, first) if labels.numel() * weight_size >= projection.SMALL_WORK else None
