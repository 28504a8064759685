"""How much memory a device has left."""

import re
from typing import Any, NamedTuple

import psutil
import torch

from rooftile.runtime import host_memory

_UNITS = {"b": 1} | {f"{x}{i}b": base ** (n + 1) for n, x in enumerate("kmgt") for i, base in (("", 1000), ("i", 1024))}
# PyTorch raises `OutOfMemoryError` only from its GPU allocator. Errors from CUDA, cuBLAS and the CPU's allocator are
# recognised by these words.
_EXHAUSTED = "out of memory", "ALLOC_FAILED", "can't allocate memory"


class Memory(NamedTuple):
    #: The bytes in this process's tensors, or None where PyTorch does not count them.
    used: int | None
    #: The bytes that new tensors could take, the allocator's cache included.
    free: int
    total: int


def of(device: torch.device) -> Memory:
    """Return the device's memory usage. A device that cannot report it is treated as having none free."""
    if device.type == "cpu":
        return Memory(None, host_memory.available(), int(psutil.virtual_memory().total))
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "mem_get_info"):
        return Memory(None, 0, 0)
    (free, total), used = module.mem_get_info(device), module.memory_allocated(device)
    share = module.get_per_process_memory_fraction(device) if hasattr(module, "get_per_process_memory_fraction") else 1
    return Memory(used, min(free + module.memory_reserved(device), int(share * total)) - used, total)


def give_back(device: torch.device) -> None:
    """Return the allocator's cache to the driver, for other allocators and other processes."""
    if empty_cache := getattr(getattr(torch, device.type, None), "empty_cache", None):
        empty_cache()


def has_run_out(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _EXHAUSTED)


def as_bytes(name: str, size: object) -> int:
    """Read a count of bytes, or a string such as "40GiB" or "1.5 GB"."""
    advice = f'{name} must be a positive number of bytes, or a size such as "40GiB", got {size!r}'
    if isinstance(size, bool) or not isinstance(size, int | float | str):
        raise TypeError(advice)
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", size.strip().lower())
        size = float(match[1]) * _UNITS.get(match[2] or "b", 0) if match else 0
    if not 1 <= size < float("inf"):
        raise ValueError(advice)
    return int(size)
