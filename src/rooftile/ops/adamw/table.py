"""The table of addresses through which one kernel updates many tensors, and its asynchronous copy to the device."""

from collections.abc import Hashable
from enum import IntEnum

import torch
from torch import Tensor

from rooftile.runtime.devices import is_capturing


class TableColumn(IntEnum):
    """The table's columns. Each parameter has a row, which begins with the addresses of its `ParameterTensors`."""

    WEIGHT = 0
    GRAD = 1
    STEPS = 2
    FIRST = 3
    SECOND = 4
    FIRST_SCALES = 5
    SECOND_SCALES = 6
    COMPENSATION = 7
    NUMBER = 8
    SIZE = 9
    #: The total count of chunks in all earlier rows.
    CHUNKS_BEFORE = 10


class Tables:
    """Caches one optimiser's tables on the device. In most steps no address has changed, so nothing is copied."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Tensor] = {}
        self._present: dict[Hashable, Tensor] = {}
        #: Pinned memory cannot be allocated during a graph capture, so some is kept ready. A captured table is never
        #: freed or reused, because every replay reads it.
        self._spare = torch.empty(0, dtype=torch.int64, device="cpu")
        self._captured: list[Tensor] = []

    def begin_step(self) -> None:
        self._last, self._present = self._present, {}

    def sent(self, values: tuple[int, ...], device: torch.device) -> Tensor:
        if is_capturing(device):
            return self._in_spare(values).to(device, non_blocking=True)
        if (table := self._last.get(key := (device, values))) is None:
            table = torch.tensor(values, device="cpu", pin_memory=device.type != "cpu").to(device, non_blocking=True)
        self._present[key] = table
        if device.type != "cpu" and len(self._spare) < 2 * (size := sum(map(len, self._present.values()))):
            self._spare = torch.empty(4 * size, dtype=torch.int64, device="cpu", pin_memory=True)
        return table

    def _in_spare(self, values: tuple[int, ...]) -> Tensor:
        if len(self._spare) < len(values):
            raise RuntimeError("take one step outside any graph before you capture the optimiser's step")
        taken, self._spare = self._spare[: len(values)], self._spare[len(values) :]
        self._captured.append(taken)
        return taken.copy_(torch.tensor(values, device="cpu"))
