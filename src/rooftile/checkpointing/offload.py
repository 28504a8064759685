"""Offloading saved activations to pinned host memory. A side stream copies them while the next layer computes."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rooftile.checkpointing.held import Held
from rooftile.runtime import host_memory

# Kernels are chosen by their operands' alignment, so a copy keeps its offset from a multiple of this many elements.
_ALIGNMENT = 128


class Offloader:
    """Offloads the layers' tensors in one forward pass. The device holds two layers' tensors at most."""

    def __init__(self, is_last_resort: bool = False) -> None:
        #: Whether `checkpoint="auto"` chose offloading because nothing else would fit.
        self.is_last_resort = is_last_resort
        self._last: weakref.ref[Parcel] | None = None

    def send(self, tensors: list[Tensor]) -> "Parcel":
        parcel = Parcel(tensors, self._last)
        if self._last and (earlier := self._last()):
            earlier.leave_device()
        self._last = weakref.ref(parcel)
        return parcel


class Parcel:
    """One layer's offloaded tensors, all from one device. Each is copied as the range of memory that it spans."""

    def __init__(self, tensors: list[Tensor], earlier: "weakref.ref[Parcel] | None") -> None:
        self._device, self._earlier = tensors[0].device, earlier
        self._views = [(x.shape, x.stride(), x.storage_offset() % _ALIGNMENT) for x in tensors]
        spans = [_span(x) for x in tensors]
        self._on_host = [_host_buffer(x) for x in spans]
        self._transfer: _Transfer | None = _Transfer(spans, self._on_host, outward=True)

    def leave_device(self) -> list[Tensor]:
        transfer, self._transfer = self._transfer, None
        return [] if transfer is None else transfer.finish()

    def prefetch(self) -> None:
        if self._transfer is None:
            room = [torch.empty_like(x, device=self._device) for x in self._on_host]
            self._transfer = _Transfer(room, self._on_host, outward=False)

    def fetch(self) -> list[Tensor]:
        self.prefetch()
        if self._earlier and (earlier := self._earlier()):
            earlier.prefetch()
        # A span that never left the device still starts somewhere within its storage.
        return [
            x.as_strided(shape, strides, x.storage_offset() + lead)
            for x, (shape, strides, lead) in zip(self.leave_device(), self._views, strict=True)
        ]


class _Transfer:
    """Copies in flight. This object holds their device memory, which must not be reused until they are done."""

    def __init__(self, on_device: list[Tensor], on_host: list[Tensor], outward: bool) -> None:
        device = on_device[0].device
        module, side = torch.get_device_module(device), _side_stream(device)
        compute = module.current_stream(device)
        side.wait_stream(compute)
        with module.stream(side):
            for near, far in zip(on_device, on_host, strict=True):
                _copy(far, near) if outward else _copy(near, far)
        self._held = [Held(x) for x in on_device]
        # As a finalizer, the wait also runs if a step is abandoned, before the memory is freed.
        self._wait = weakref.finalize(self, compute.wait_event, side.record_event())
        self._wait.atexit = False

    def finish(self) -> list[Tensor]:
        self._wait()
        return [x.get() for x in self._held]


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def _span(x: Tensor) -> Tensor:
    start, lead = int(x.storage_offset()), int(x.storage_offset()) % _ALIGNMENT
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided((lead + length,), (1,), start - lead)


def _host_buffer(like: Tensor) -> Tensor:
    problem = f'checkpoint="offload" ran out of host memory at a tensor of {like.nbytes / 2**20:.0f} MiB'
    advice = 'use fewer tokens a step, or checkpoint="layers"'
    # Linux would rather kill the process than refuse the buffer, which PyTorch may round up to twice the size.
    if host_memory.available() < 2 * like.nbytes:
        raise MemoryError(f"{problem}: {advice}")
    try:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=not like.is_cpu)
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise MemoryError(f"{problem}: {advice}") from error
