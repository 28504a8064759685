"""Identifies a device and its capabilities.

Only `profile_for` starts Triton's driver, and only kernels need it. Asking about the CPU never touches a GPU.
"""

import os
import re
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from typing import Any

import torch

from rooftile.runtime import backends, checks
from rooftile.runtime.profiles import CAPABILITIES, FNUZ_FP8, FP8, OCP_FP8, PROFILES, Profile

_HOSTS = "cpu", "meta"


def profile_for(device: torch.device) -> Profile:
    """Return the device's own profile, or the one that ROOFTILE_PROFILE names."""
    return _resolve(device, os.environ.get("ROOFTILE_PROFILE"))


def fp8_formats(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the device's e4m3 and e5m2 dtypes, or () if it or the forced profile has no FP8.

    On the CPU, PyTorch emulates every FP8 format.
    """
    forced = os.environ.get("ROOFTILE_PROFILE")
    if device.type in _HOSTS:
        return _named(forced).fp8 if forced else FP8
    return () if forced and not _named(forced).fp8 else _own_fp8(device)


@backends.constant
def has_widening_matmul(device: torch.device) -> bool:
    """Whether PyTorch's matmul takes 16-bit operands to an fp32 result (`out_dtype`)."""
    return _is_ampere_or_later(device)


@backends.constant
def has_grouped_matmul(device: torch.device) -> bool:
    return profile_for(device).grouped_matmul


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and "NVIDIA" in device_name(device) and torch.cuda.get_device_capability(device)[0] > 7


def default_device() -> torch.device:
    """Return the current accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else device.type


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, during which the host must not wait for the device."""
    module = torch.get_device_module(device)
    return hasattr(module, "is_current_stream_capturing") and bool(module.is_current_stream_capturing())


def _name(device_type: str, backend: str, arch: Any) -> str:
    """Return the profile's name for a Triton target.

    PyTorch's device type is not enough, because it is also "cuda" on AMD and Kunlunxin devices.
    """
    if backend == "cuda" and arch < 80:
        return "sm75"
    if backend == "cuda":
        # Cards from sm110 on have as much shared memory as Ada (sm89).
        return "sm80" if arch < 89 else "sm90" if arch // 10 == 9 else "sm100" if arch // 10 == 10 else "sm89"
    if backend == "hip" and arch in ("gfx942", "gfx950"):
        return str(arch)
    if backend == "npu":
        return "ascend-910b" if _ascend_takes_bf16() else "ascend-910b-fp32"
    # Intel's Triton back end is also named "xpu", but its device type is not "cuda".
    return "kunlunxin" if (backend, device_type) == ("xpu", "cuda") else "generic"


def _ascend_takes_bf16() -> bool:
    """Whether triton-ascend is 3.2 or later, the first release that is known to compile the kernels in bf16."""
    versions = [
        re.fullmatch(r"(\d+)\.(\d+)\.\d+(\.post\d+)?", d.version) for d in metadata.distributions(name="triton-ascend")
    ]
    return any(match and (int(match[1]), int(match[2])) >= (3, 2) for match in versions)


@cache
def _own_fp8(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the FP8 dtypes that `torch._scaled_mm` accepts on this device."""
    if device.type != "cuda":
        return OCP_FP8 if device.type == "xpu" else ()
    if not torch.version.hip:
        return OCP_FP8 if torch.cuda.get_device_capability(device) >= (8, 9) else ()
    arch = torch.cuda.get_device_properties(device).gcnArchName
    return FNUZ_FP8 if arch.startswith("gfx942") else OCP_FP8 if arch.startswith(("gfx95", "gfx12")) else ()


def _named(name: str) -> Profile:
    checks.one_of("ROOFTILE_PROFILE", name, tuple(PROFILES))
    return PROFILES[name]


def _detect(device: torch.device) -> Profile | None:
    """Return the device's own profile, or None if the device cannot run Triton kernels."""
    if device.type in (*_HOSTS, "mps") or device.type != default_device().type or not util.find_spec("triton"):
        return None
    from triton.runtime import driver

    with torch.accelerator.device_index(device.index):
        target = driver.active.get_current_target()
        properties = driver.active.utils.get_device_properties(torch.accelerator.current_device_index())
    profile = PROFILES[_name(device.type, target.backend, target.arch)]
    cores = properties.get(profile.cores_key, profile.cores)
    # If the profile launches at most one program per core, that limit follows the real count of cores.
    return replace(
        profile, cores=cores, max_programs=cores if profile.max_programs == profile.cores else profile.max_programs
    )


@cache
def _resolve(device: torch.device, forced: str | None) -> Profile:
    own = _detect(device)
    if not forced:
        return own or PROFILES["generic"]
    profile = _named(forced)
    if own is None:
        return profile
    # A forced profile brings its tuning and its limits, but cannot add capabilities that this device lacks.
    return replace(
        profile,
        cores=own.cores if own.vendor == profile.vendor else profile.cores,
        options=own.options,
        warp_size=own.warp_size and profile.warp_size,
        widen_bf16=own.widen_bf16 or profile.widen_bf16,
        **{name: min(getattr(own, name), getattr(profile, name)) for name in CAPABILITIES},
    )
