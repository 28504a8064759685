"""Which back end the user has asked for, and whether this machine can run it. torch.compile traces this."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import torch

from rooftile.runtime import checks, cutile

T = TypeVar("T")
Language = Literal["triton", "cutile"]
Backend = Literal["triton", "cutile", "torch"]
BACKENDS = ("auto", "triton", "cutile", "torch")

HAS_TRITON = importlib.util.find_spec("triton") is not None
_chosen: str | None = None


def set_backend(name: str | None) -> None:
    """Choose the back end for the whole process. None hands the choice back to ROOFTILE_BACKEND."""
    global _chosen
    if name is not None:
        checks.one_of("backend", name, BACKENDS)
        _require(name)
    _chosen = name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the back end for the length of a `with` block."""
    global _chosen
    previous = _chosen
    set_backend(name)
    try:
        yield
    finally:
        _chosen = previous


def requested(device: torch.device) -> str:
    """Return the one of `BACKENDS` that `set_backend` or else ROOFTILE_BACKEND names."""
    if _chosen is not None:
        return _chosen
    name = os.environ.get("ROOFTILE_BACKEND")
    if not name:
        return "auto"
    checks.one_of("ROOFTILE_BACKEND", name, BACKENDS)
    # Examining a GPU starts it, which a worker that is forked later cannot undo.
    if device.type != "cpu" or not _has_gpu():
        _require(name)
    return name


def is_interpreted(name: str) -> bool:
    """Whether this back end's kernels run on CPU tensors."""
    return name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def constant(function: Callable[..., T]) -> Callable[..., T]:
    """Act as `torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def _has_gpu() -> bool:
    """Whether there is a GPU. Unlike `is_available`, counting the devices starts no driver."""
    return torch.accelerator.device_count() > 0


@constant
def _cutile_obstacle() -> str:
    return cutile.obstacle()


def _require(name: str) -> None:
    if name in ("auto", "torch"):
        return
    if name == "cutile" and (obstacle := _cutile_obstacle()):
        raise RuntimeError(f"the cutile back end needs {obstacle}")
    if not HAS_TRITON:
        raise RuntimeError(f"the {name} back end needs Triton, which exists for Linux only: pip install triton")
    if not is_interpreted(name) and not torch.accelerator.is_available():
        raise RuntimeError(
            f"the {name} back end needs a GPU, and PyTorch sees none: install a GPU build (pip install torch), "
            "or choose triton with TRITON_INTERPRET=1 to run its kernels slowly on the CPU"
        )
