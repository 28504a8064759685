"""Device profiles: facts of the hardware and its compiler. How each op is tuned for them is in its own `plans.py`."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

#: Each pair is an e4m3 and an e5m2 format. AMD's MI300 has its own pair.
OCP_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
FNUZ_FP8 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
FP8 = *OCP_FP8, *FNUZ_FP8


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    #: The profiles whose tuning an op borrows if it has none for this one, nearest first.
    like: tuple[str, ...] = ()
    vendor: str = ""
    #: The vendor's own launch options.
    options: dict[str, Any] = field(default_factory=dict)
    #: The count of cores. The device's own count replaces it, if Triton reports one under `cores_key`.
    cores: int = 8
    cores_key: str = "multiprocessor_count"
    #: 0 means that the device has no warps, and that its launches specify neither warps nor stages.
    warp_size: int = 32
    #: The FP8 formats of such a device. A real device is asked for its own.
    fp8: tuple[torch.dtype, ...] = ()
    #: Whether the host gives kernels fp32 copies of bf16 tensors, for a compiler that has no bf16.
    widen_bf16: bool = False

    # The rest are `CAPABILITIES`.
    max_programs: int = 65535
    max_warps: int = 8
    #: The bytes that a core has for prefetching a loop's rows (`tl.range` with stages).
    prefetch_bytes: int = 0
    #: A core's registers divided by the warp size, where a launch can cap their use (`maxnreg`).
    lane_registers: int = 0
    #: Whether a compiled kernel can be launched again without Triton's dispatch.
    direct_launch: bool = False
    #: Whether Triton's casts to FP8 are known to saturate, and to round from fp32 in one step.
    saturates_fp8: bool = False
    rounds_fp8: bool = False
    atomics: bool = False
    #: Whether running programs can wait for each other, through ordered atomics.
    teams: bool = False
    #: Whether a kernel can raise an asynchronous assert.
    asserts: bool = False
    #: Whether the device has tensor descriptors (TMA).
    descriptors: bool = False
    #: Whether `tl.dot` takes tiles that were gathered row by row.
    gathered_dot: bool = True
    #: Whether `tl.dot` runs on matrix units. Without them it compiles to scalar code.
    matrix_dot: bool = True
    #: Whether PyTorch's grouped matmul is fast, and gives zeros for an empty group. On Blackwell it has given garbage.
    grouped_matmul: bool = False
    #: Whether the device has Hopper's matrix instructions, for which the matmuls in Gluon are written.
    gluon: bool = False


_FIELDS = list(Profile.__annotations__)
#: The fields in which a forced profile is limited to what the real device can do.
CAPABILITIES = _FIELDS[_FIELDS.index("max_programs") :]

_SM75 = Profile("sm75", vendor="nvidia", matrix_dot=False)
_SM80 = Profile(
    "sm80",
    vendor="nvidia",
    max_programs=2**31 - 1,
    max_warps=32,
    # This is what the smallest of these cards has.
    prefetch_bytes=96 * 1024,
    lane_registers=2048,
    direct_launch=True,
    atomics=True,
    teams=True,
    asserts=True,
)
_SM89 = replace(_SM80, name="sm89", like=("sm80",), fp8=OCP_FP8, saturates_fp8=True)
_SM100 = replace(_SM89, name="sm100", prefetch_bytes=200 * 1024, rounds_fp8=True, descriptors=True)
_SM90 = replace(_SM100, name="sm90", grouped_matmul=True, gluon=True)

_GFX942 = Profile(
    "gfx942",
    vendor="amd",
    cores=304,
    warp_size=64,
    fp8=FNUZ_FP8,
    # A grid has fewer than 2^32 threads.
    max_programs=(2**32 - 1) // (16 * 64),
    max_warps=16,
    atomics=True,
)
_GFX950 = replace(_GFX942, name="gfx950", like=("gfx942",), cores=256, fp8=OCP_FP8)

_ASCEND = Profile(
    "ascend-910b",
    vendor="ascend",
    options={"multibuffer": True},
    cores=48,
    cores_key="num_vectorcore",
    warp_size=0,
    # One program for each vector core is best, and the limit is 65,535.
    max_programs=48,
)
_ASCEND_FP32 = replace(_ASCEND, name="ascend-910b-fp32", like=("ascend-910b",), widen_bf16=True)

_KUNLUNXIN = Profile(
    "kunlunxin",
    vendor="kunlunxin",
    options={"buffer_size_limit": 2048},
    cores=12,
    cores_key="",
    warp_size=0,
    max_programs=12,
    gathered_dot=False,
)

_ALL = Profile("generic"), _SM80, _SM89, _SM90, _SM100, _GFX942, _GFX950, _ASCEND, _ASCEND_FP32, _KUNLUNXIN, _SM75
PROFILES = {profile.name: profile for profile in _ALL}
