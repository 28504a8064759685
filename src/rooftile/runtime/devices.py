"""Device profiles. Whatever differs between devices is a field here, never a branch in a kernel or a launcher."""

import os
from dataclasses import dataclass, field, replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch

from rooftile.runtime import checks


class Tile(NamedTuple):
    """The elements that a program holds at once, and the warps that share them."""

    block: int
    warps: int


class RowTile(NamedTuple):
    """A tile of whole rows: many short ones, or one that is longer than `block` and gets more warps."""

    block: int
    warps: int
    # The widest row that a program holds. Wider ones are read twice.
    widest: int
    # If set, only this many `block`s are at work on a core, and the programs loop over the rows.
    per_core: int = 0
    # Otherwise, a cap on each thread's registers.
    registers: int = 0


class MatmulTile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    # Row tiles that run side by side, so that their operands stay in L2.
    group: int
    # The gain over cuBLAS and separate passes falls with the inner size, to 1% at this one.
    max_depth: int


class BandTile(NamedTuple):
    """An attention kernel's tile: the positions that a program owns, and those that it meets at once."""

    rows: int
    cols: int
    warps: int
    stages: int


#: Pairs of e4m3 and e5m2.
FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    max_programs: int
    # Read from the device where it tells.
    cores: int = 8
    # Kernels that reduce a row, block by block.
    scan: Tile = Tile(2048, 4)
    # Kernels that map each element on its own: after some work for each tile, with none, or to and from two bits.
    stream: Tile = Tile(2048, 4)
    elementwise: Tile = Tile(1024, 4)
    packing: Tile = Tile(2048, 4)
    max_warps: int = 8
    # Kernels that reduce rows and then map them.
    softmax: RowTile = RowTile(2048, 4, widest=4096)
    norm: RowTile = RowTile(2048, 4, widest=4096)
    norm_backward: RowTile = RowTile(2048, 4, widest=2048, per_core=2)
    # Kernels that sum down columns, and not along rows.
    columns: RowTile = RowTile(2048, 4, widest=1024, per_core=2)
    # Any of those on rows off 16-byte boundaries, whose narrow loads spread a short row over many warps.
    unaligned: RowTile = RowTile(1024, 2, widest=2048, per_core=8)
    # The largest tiles of kernels that read a wide row, or a strip of `strip` columns, twice.
    twice: Tile = Tile(2048, 4)
    strips: Tile = Tile(2048, 4)
    strip: int = 64
    # A row that is read twice gets a block of one element for this many of its bytes. Fewer keep fewer rows in L2.
    twice_bytes: int = 8
    # The kernel that reduces a whole tensor, and those that cast one to 8 bits, without and with a transposed copy.
    whole: RowTile = RowTile(2048, 4, widest=2048, per_core=2)
    cast: Tile = Tile(2048, 4)
    transposing: RowTile = RowTile(2048, 4, widest=64)
    band: BandTile = BandTile(32, 32, 2, 1)
    # A core's room for rows fetched ahead of a loop (`tl.range` with stages). With 0, none are.
    prefetch_bytes: int = 0
    # A core's registers over the warp size, where a launch can cap their use (`maxnreg`).
    lane_registers: int = 0
    # Whether a compiled kernel can be launched again without Triton's dispatch, as `replay` does.
    replay: bool = False
    # Its e4m3 and e5m2, if it has them.
    fp8: tuple[torch.dtype, ...] = ()
    atomics: bool = False
    # Whether a kernel can raise an asynchronous assert.
    asserts: bool = False
    # Whether PyTorch's matmul takes 16-bit operands to an fp32 result (`out_dtype`).
    widening_matmul: bool = False
    # Set where a matmul written with tensor descriptors (TMA) keeps up with the vendor's.
    matmul: MatmulTile | None = None
    # The fields that differ for cuTile's kernels.
    cutile: dict[str, Any] = field(default_factory=dict)


_GENERIC = Profile("generic", max_programs=65535)
_SM80 = Profile(
    "sm80",
    max_programs=2**31 - 1,
    max_warps=32,
    scan=Tile(4096, 8),
    stream=Tile(4096, 4),
    softmax=RowTile(4096, 4, widest=8192),
    norm=RowTile(2048, 2, widest=32768),
    norm_backward=RowTile(4096, 4, widest=16384, per_core=2),
    columns=RowTile(2048, 4, widest=1024, per_core=4),
    unaligned=RowTile(1024, 2, widest=4096, per_core=8),
    twice=Tile(32768, 32),
    strips=Tile(16384, 16),
    whole=RowTile(16384, 16, widest=16384, per_core=4),
    cast=Tile(4096, 4),
    transposing=RowTile(8192, 4, widest=128),
    band=BandTile(64, 32, 4, 3),
    # What the smallest of these cards has.
    prefetch_bytes=96 * 1024,
    lane_registers=2048,
    replay=True,
    atomics=True,
    asserts=True,
    widening_matmul=True,
    # cuTile spends more on a program's addresses and is freer with registers. It has no eviction hints.
    cutile={
        "elementwise": Tile(2048, 4),
        "packing": Tile(4096, 4),
        "norm": RowTile(4096, 4, widest=32768, registers=80),
        "norm_backward": RowTile(4096, 8, widest=16384, per_core=2),
        "twice_bytes": 4,
    },
)
_SM89 = replace(_SM80, name="sm89", fp8=FP8[:2])
_SM90 = replace(
    _SM89,
    name="sm90",
    prefetch_bytes=200 * 1024,
    matmul=MatmulTile(128, 256, 64, warps=8, stages=3, group=16, max_depth=4096),
)

PROFILES = {profile.name: profile for profile in (_GENERIC, _SM80, _SM89, _SM90)}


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


@cache
def _resolve(device: torch.device, forced: str | None) -> Profile:
    profile = _GENERIC
    if device.type == "cuda" and torch.version.cuda is not None:
        properties = torch.cuda.get_device_properties(device)
        if properties.major >= 8:
            profile = (
                _SM90 if properties.major == 9 else _SM80 if (properties.major, properties.minor) < (8, 9) else _SM89
            )
        profile = replace(profile, cores=properties.multi_processor_count)
    if not forced:
        return profile
    checks.one_of("ROOFTILE_PROFILE", forced, tuple(PROFILES))
    # A forced profile brings its launch plans, but cannot lend PyTorch a matmul that this device lacks.
    widening = PROFILES[forced].widening_matmul and profile.widening_matmul
    return replace(PROFILES[forced], cores=profile.cores, widening_matmul=widening)
