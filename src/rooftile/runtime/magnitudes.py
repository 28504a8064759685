"""A tensor's largest magnitude, found by the kernel that wrote it, so that a cast to FP8 need not read it for that.

It is kept with the tensor's memory, and so outlasts views and the way through autograd. It is the very number that the
cast would find, so results do not depend on whether it is there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

_WANTED = ContextVar("magnitudes", default=False)
_NOTED: WeakKeyDictionary[UntypedStorage, tuple[Tensor, tuple[object, ...]]] = WeakKeyDictionary()


@contextmanager
def asked_for() -> Iterator[None]:
    """Of the norms and rotations that run inside, and of their gradients."""
    token = _WANTED.set(not torch.is_inference_mode_enabled())
    try:
        yield
    finally:
        _WANTED.reset(token)


def are_wanted(backend: str) -> bool:
    return backend == "triton" and not torch.compiler.is_compiling() and _WANTED.get()


def allocate_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return like.new_empty((), dtype=torch.float32) if wanted and like is not None and like.numel() else None


def note(x: Tensor | None, amax: Tensor | None) -> Tensor | None:
    """It returns `x`."""
    if x is not None and amax is not None:
        _NOTED[x.untyped_storage()] = amax, _state(x)
    return x


def of(x: Tensor) -> Tensor | None:
    """None unless `x` is all of a noted tensor, unchanged."""
    if torch.compiler.is_compiling() or x.is_inference() or not x.is_contiguous():
        return None
    amax, state = _NOTED.get(x.untyped_storage(), (None, None))
    return amax if state == _state(x) else None


def _state(x: Tensor) -> tuple[object, ...]:
    return x.numel(), x.dtype, x._version
