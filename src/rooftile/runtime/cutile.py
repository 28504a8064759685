"""Compiles and launches cuTile kernels, and checks whether this machine can run them."""

import ctypes
import inspect
import io
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from rooftile.runtime.tiling import Plan

# The oldest versions that the kernels are tested with. The 13.3 compiler is reported to miscompile similar kernels.
_PACKAGE, _COMPILER, _DRIVER = (1, 9), "13.5", 13000
_INSTALL = "pip install 'rooftile[cutile]'"
_LANE_REGISTERS = 2048


class Kernel:
    """Decorator for a cuTile kernel. A parameter is a constant if its name is in capitals or its argument is None.

    Kernels address memory by offsets, as the Triton ones do, so a tensor is passed as its first element alone. cuTile
    would otherwise recompile for each pattern of shapes and strides.
    """

    def __init__(self, function: Any) -> None:
        self.fn, self.arg_names = function, list(inspect.signature(function).parameters)
        self._constants = [name.isupper() for name in self.arg_names]

    def launch(self, plan: Plan, device: torch.device, args: Sequence[Any]) -> None:
        kernel, stream = self.variant(plan, args), torch.cuda.current_stream(device)
        import_module("cuda.tile").launch(stream, (plan.programs,), kernel, tuple(map(operand, args)))

    def variant(self, plan: Plan, args: Sequence[Any]) -> Any:
        """Return the `cuda.tile.kernel` that is specialised for this plan and these kinds of argument."""
        pairs = zip(self._constants, args, strict=True)
        kinds = tuple([None if constant or x is None else isinstance(x, int) for constant, x in pairs])
        occupancy = min(32, _LANE_REGISTERS // (plan.registers * plan.warps)) if plan.registers else None
        return _variant(self.fn, kinds, plan.warps, occupancy)


@cache
def _variant(function: Any, kinds: tuple[bool | None, ...], warps: int, occupancy: int | None) -> Any:
    """Copy the function with annotations that tell cuTile each parameter's kind, and make the copy a kernel.

    In `kinds`, None marks a constant, True a 64-bit integer, and False anything else.
    """
    ct, names = import_module("cuda.tile"), inspect.signature(function).parameters
    twin = FunctionType(function.__code__, function.__globals__, function.__name__)
    annotations = {None: ct.Constant, True: ct.ScalarInt64, False: Any}
    twin.__annotations__ = {name: annotations[kind] for name, kind in zip(names, kinds, strict=True)}
    return ct.kernel(twin, num_worker_warps=warps, occupancy=occupancy)


def operand(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.detach().as_strided((min(1, x.numel()),), (1,))
    return getattr(import_module("cuda.tile"), str(x).removeprefix("torch.")) if type(x) is torch.dtype else x


@cache
def obstacle() -> str:
    """Return what this machine lacks for cuTile and how to get it, or "" if it lacks nothing."""
    try:
        ct = import_module("cuda.tile")
    except ImportError:
        return f"the cuda-tile package: {_INSTALL}"
    if tuple(map(int, re.findall(r"\d+", ct.__version__)[:2])) < _PACKAGE:
        return f"cuda-tile {'.'.join(map(str, _PACKAGE))} or later, got {ct.__version__}: {_INSTALL}"
    try:
        signature = ct.compilation.KernelSignature([], ct.compilation.CallingConvention.cutile_python_v1())
        options = {"gpu_code": "sm_90", "output_format": "cubin", "bytecode_version": _COMPILER}
        ct.compilation.export_kernel(ct.kernel(_nothing), [signature], io.BytesIO(), **options)
    except (FileNotFoundError, ct.TileError):
        return f"the tileiras compiler, {_COMPILER} or later: {_INSTALL}"
    if torch.version.cuda is None or not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        return "an NVIDIA GPU from Ampere on, and PyTorch sees none: choose the auto back end"
    if (driver := _driver_version()) < _DRIVER:
        return f"a driver for CUDA 13, got one for CUDA {driver // 1000}: install NVIDIA's driver 580 or later"
    return ""


def _nothing() -> None:
    pass


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
