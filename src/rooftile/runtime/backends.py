"""Which back end runs an op. torch.compile traces `select`, so it stays plain Python."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from rooftile.runtime import checks, cutile, devices

BACKENDS = ("auto", "triton", "cutile", "torch")
#: Each op, and whether it has cuTile kernels.
OPS: dict[str, bool] = {}
#: A family's `triton` or `cutile` module. The two hold kernels of the same names and parameters.
Kernels = ModuleType

_TRITON_DEVICES = ("cuda", "npu", "xpu")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_chosen: str | None = None


def _constant(function: Callable[..., str]) -> Callable[..., str]:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def declare(*op_names: str, cutile: bool = True) -> None:
    """Make ops known to `backend_for` and `rooftile info`."""
    OPS.update(dict.fromkeys(op_names, cutile))


def set_backend(name: str | None) -> None:
    """Choose the back end for the whole process. None hands the choice back to ROOFTILE_BACKEND."""
    global _chosen
    if name is not None:
        _require("backend", name)
    _chosen = name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """`set_backend` for the length of a `with` block."""
    global _chosen
    previous = _chosen
    set_backend(name)
    try:
        yield
    finally:
        _chosen = previous


def backend_for(op_name: str, device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """The name of the back end that runs this op on such tensors."""
    checks.one_of("op_name", op_name, list(OPS))
    return explain(op_name, torch.device(device), dtype)[0]


def select(op_name: str, input: torch.Tensor, *others: torch.Tensor | None) -> str:
    """The name of the back end for a call on these tensors."""
    dtype = input.dtype
    for other in others:
        if other is not None and other.dtype == torch.float64:
            dtype = other.dtype
    return explain(op_name, input.device, dtype)[0]


def explain(op_name: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """A back end's name, and the reason for it."""
    name = _chosen
    if name is None:
        name = os.environ.get("ROOFTILE_BACKEND") or "auto"
        _require("ROOFTILE_BACKEND", name)
    if name == "torch":
        return "torch", "chosen by name"
    if dtype == torch.float64:
        return "torch", "the kernels compute in fp32, and the input is fp64"
    interpreted = name != "auto" and device.type == "cpu" and _interpreting(name)
    if device.type not in _TRITON_DEVICES and not interpreted:
        return "torch", f"no kernels run on {device.type} tensors"
    if not _HAS_TRITON:
        return "torch", "Triton is not installed"
    if declined := _declined(op_name, device):
        return "torch", declined
    if name == "auto":
        return "triton", "the default on an accelerator"
    if name == "cutile" and not OPS[op_name]:
        return "triton", "cutile was chosen, but this op has no cuTile kernel"
    return name, "chosen by name" + ", and interpreted" * interpreted


@cache
def load(package: str | None, backend: str) -> Any:
    """An op's back end. It is imported on first use, so that rooftile itself needs only PyTorch."""
    module = importlib.import_module(f"{package}.{backend}")
    return module if backend == "torch" else _Launches(importlib.import_module(f"{package}.launches"), module)


class _Launches:
    """The functions of a family's `launches`, given one language's kernels."""

    def __init__(self, functions: ModuleType, kernels: Kernels) -> None:
        self._functions, self._kernels = functions, kernels

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._functions, name), self._kernels)


@_constant
def _declined(op_name: str, device: torch.device) -> str:
    profile = devices.profile_for(device)
    reason = profile.declines.get(op_name)
    return f"the {profile.name} profile declines it: {reason}" if reason else ""


@_constant
def _cutile_obstacle() -> str:
    return cutile.obstacle()


def _interpreting(name: str) -> bool:
    return name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def _require(source: str, name: str) -> None:
    checks.one_of(source, name, BACKENDS)
    if name in ("auto", "torch"):
        return
    if name == "cutile" and (obstacle := _cutile_obstacle()):
        raise RuntimeError(f"the cutile back end needs {obstacle}")
    if not _HAS_TRITON:
        raise RuntimeError(f"the {name} back end needs Triton, which exists for Linux only: pip install triton")
    if not _interpreting(name) and not torch.accelerator.is_available():
        raise RuntimeError(
            f"the {name} back end needs a GPU, and PyTorch sees none: install a GPU build (pip install torch), "
            "or choose triton with TRITON_INTERPRET=1 to run its kernels slowly on the CPU"
        )
