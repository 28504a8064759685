"""Which back end runs an op. torch.compile traces `select`, so it stays plain Python."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

from rooftile.runtime import checks

BACKENDS = ("auto", "triton", "cutile", "torch")
OPS: list[str] = []

_TRITON_DEVICES = ("cuda", "npu", "xpu")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_CUTILE = importlib.util.find_spec("cuda") is not None and importlib.util.find_spec("cuda.tile") is not None
_chosen: str | None = None


def declare(*op_names: str) -> None:
    """Make ops known to `backend_for` and `rooftile info`."""
    OPS.extend(op_names)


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
    checks.one_of("op_name", op_name, OPS)
    return explain(torch.device(device).type, dtype)[0]


def select(input: torch.Tensor, *others: torch.Tensor | None) -> str:
    """The name of the back end for a call on these tensors."""
    dtype = input.dtype
    for other in others:
        if other is not None and other.dtype == torch.float64:
            dtype = other.dtype
    return explain(input.device.type, dtype)[0]


def explain(device_type: str, dtype: torch.dtype) -> tuple[str, str]:
    """A back end's name, and the reason for it."""
    name = _chosen
    if name is None:
        name = os.environ.get("ROOFTILE_BACKEND") or "auto"
        _require("ROOFTILE_BACKEND", name)
    if name == "torch":
        return "torch", "chosen by name"
    if dtype == torch.float64:
        return "torch", "the kernels compute in fp32, and the input is fp64"
    if device_type not in _TRITON_DEVICES:
        if name == "triton" and device_type == "cpu" and _interpreting():
            return "triton", "chosen by name, and run by Triton's interpreter"
        return "torch", f"no kernels run on {device_type} tensors"
    if not _HAS_TRITON:
        return "torch", "Triton is not installed"
    if name == "cutile":
        return "triton", "cutile was chosen, but this op has no cuTile kernel"
    return "triton", "chosen by name" if name == "triton" else "the default on an accelerator"


@cache
def load(package: str | None, backend: str) -> ModuleType:
    """An op's kernels. They are imported on first use, so that rooftile itself needs only PyTorch."""
    return importlib.import_module(f"{package}.{backend}")


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _require(source: str, name: str) -> None:
    checks.one_of(source, name, BACKENDS)
    if name in ("auto", "torch"):
        return
    if name == "cutile" and not _HAS_CUTILE:
        raise RuntimeError("the cutile back end needs cuTile: pip install 'cuda-tile[tileiras]'")
    if not _HAS_TRITON:
        raise RuntimeError(f"the {name} back end needs Triton, which exists for Linux only: pip install triton")
    if not (name == "triton" and _interpreting()) and not torch.accelerator.is_available():
        raise RuntimeError(
            f"the {name} back end needs a GPU, and PyTorch sees none: install a GPU build (pip install torch), "
            "or choose triton with TRITON_INTERPRET=1 to run its kernels slowly on the CPU"
        )
