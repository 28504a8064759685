"""Which profile a device gets, and what else the library asks of devices, each through its own module."""

import os
import re
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from types import ModuleType
from typing import Any

import torch

from rooftile.runtime import checks
from rooftile.runtime.profiles import FP8, PROFILES, Profile

# What a device of one vendor cannot take from another's profile.
_NATIVE = "options", "lane_registers", "matmul", "replay", "row_team", "strip_team"


def profile_for(device: torch.device, kernels: ModuleType | None = None) -> Profile:
    """The device's own profile, or the one that ROOFTILE_PROFILE names, as tuned for these kernels' language."""
    profile = _resolve(device, os.environ.get("ROOFTILE_PROFILE"))
    return replace(profile, **profile.cutile) if kernels and kernels.__name__.endswith("cutile") else profile


def fp8_formats(device: torch.device) -> tuple[torch.dtype, ...]:
    """On the CPU, PyTorch emulates them all."""
    return FP8 if device.type in ("cpu", "meta") and not os.environ.get("ROOFTILE_PROFILE") else profile_for(device).fp8


def default_device() -> torch.device:
    """The current accelerator, or the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else device.type


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being recorded, in which the host cannot wait for the device."""
    module = torch.get_device_module(device)
    return hasattr(module, "is_current_stream_capturing") and bool(module.is_current_stream_capturing())


def _name(device_type: str, backend: str, arch: Any) -> str:
    """By Triton's target. PyTorch's device type alone would not do: AMD's and Kunlunxin's are "cuda" too."""
    if backend == "cuda" and arch >= 80:
        # From 110 on, the cards have Ada's shared memory.
        return "sm80" if arch < 89 else "sm90" if arch // 10 == 9 else "sm100" if arch // 10 == 10 else "sm89"
    if backend == "hip" and arch in ("gfx942", "gfx950"):
        return str(arch)
    if backend == "npu":
        return "ascend-910b" if _ascend_takes_bf16() else "ascend-910b-fp32"
    # Intel's Triton has the same name, and its own device type.
    return "kunlunxin" if (backend, device_type) == ("xpu", "cuda") else "generic"


def _ascend_takes_bf16() -> bool:
    """From the first release that the kernels are known to lower in."""
    versions = [
        re.fullmatch(r"(\d+)\.(\d+)\.\d+(\.post\d+)?", d.version) for d in metadata.distributions(name="triton-ascend")
    ]
    return any(match and (int(match[1]), int(match[2])) >= (3, 2) for match in versions)


def _detect(device: torch.device) -> Profile | None:
    """None for a device that runs no kernels of its own."""
    if device.type != default_device().type or device.type in ("cpu", "mps") or not util.find_spec("triton"):
        return None
    from triton.runtime import driver

    with torch.accelerator.device_index(device.index):
        target = driver.active.get_current_target()
        properties = driver.active.utils.get_device_properties(torch.accelerator.current_device_index())
    profile = PROFILES[_name(device.type, target.backend, target.arch)]
    cores = properties.get(profile.cores_key, profile.cores)
    # A profile that has one program for each core keeps that.
    return replace(
        profile, cores=cores, max_programs=cores if profile.max_programs == profile.cores else profile.max_programs
    )


@cache
def _resolve(device: torch.device, forced: str | None) -> Profile:
    own = _detect(device)
    if not forced:
        return own or PROFILES["generic"]
    checks.one_of("ROOFTILE_PROFILE", forced, tuple(PROFILES))
    # A forced profile brings its launch plans, but cannot lend this device what it lacks.
    profile = replace(
        PROFILES[forced], widening_matmul=PROFILES[forced].widening_matmul and bool(own and own.widening_matmul)
    )
    if own is None:
        return profile
    if own.vendor in (profile.vendor, ""):
        return replace(profile, cores=own.cores)
    plain = {name: getattr(PROFILES["generic"], name) for name in _NATIVE}
    return replace(profile, **plain, fp8=profile.fp8 and own.fp8)
