"""Device profiles. Whatever differs between devices is a field here, never a branch in a kernel or a launcher."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch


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


class TeamTile(NamedTuple):
    """For programs that each read a part of a line twice, and wait for each other in between."""

    block: int
    warps: int
    # What one of them reads, so that the parts in flight fit L2.
    part_bytes: int
    # A line of fewer parts fits L2 as it is, and a team of more loses too much by waiting.
    fewest: int
    most: int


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
    vendor: str = ""
    # The device's own count replaces this, if Triton has one under `cores_key`.
    cores: int = 8
    cores_key: str = "multiprocessor_count"
    # With 0 the device has no warps, and its launches say nothing of warps or stages.
    warp_size: int = 32
    # The vendor's own launch options.
    options: dict[str, Any] = field(default_factory=dict)
    # Ops that run on the `torch` back end, and why.
    declines: dict[str, str] = field(default_factory=dict)
    # Whether the host gives kernels fp32 copies of bf16 tensors, for a compiler that has no bf16.
    widen_bf16: bool = False
    # Kernels that reduce a row, block by block.
    scan: Tile = Tile(2048, 4)
    # The kernel that holds many values for each token of a sequence.
    sequence: Tile = Tile(512, 4)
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
    # Where those are set, a longer row or strip gets a team.
    row_team: TeamTile | None = None
    strip_team: TeamTile | None = None
    # How often a member asks after the others before it reduces their parts itself, so that it never hangs.
    patience: int = 1000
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
    # Whether Triton's casts to them are known to saturate.
    saturates: bool = False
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
    vendor="nvidia",
    max_programs=2**31 - 1,
    max_warps=32,
    scan=Tile(4096, 8),
    sequence=Tile(1024, 8),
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
_SM89 = replace(_SM80, name="sm89", fp8=FP8[:2], saturates=True)
_SM90 = replace(
    _SM89,
    name="sm90",
    prefetch_bytes=200 * 1024,
    row_team=TeamTile(4096, 8, 32768, fewest=8, most=64),
    strip_team=TeamTile(4096, 4, 65536, fewest=8, most=16),
    cutile={**_SM89.cutile, "row_team": TeamTile(4096, 4, 32768, fewest=8, most=64), "strip_team": None},
    matmul=MatmulTile(128, 256, 64, warps=8, stages=3, group=16, max_depth=4096),
)

# Its matrix units differ from Hopper's, so cuBLAS keeps every matmul.
_SM100 = replace(_SM89, name="sm100", prefetch_bytes=_SM90.prefetch_bytes)

# Four of these warps cover a block of 2048 with one 16-byte load a thread.
_GFX942 = Profile(
    "gfx942",
    vendor="amd",
    # A grid has fewer than 2^32 threads.
    max_programs=(2**32 - 1) // (16 * 64),
    cores=304,
    warp_size=64,
    max_warps=16,
    softmax=RowTile(2048, 4, widest=8192),
    norm=RowTile(2048, 4, widest=16384),
    norm_backward=RowTile(2048, 4, widest=8192, per_core=2),
    twice=Tile(8192, 16),
    fp8=FP8[2:],
    atomics=True,
)
_GFX950 = replace(_GFX942, name="gfx950", cores=256, fp8=FP8[:2])

_ASCEND_BUFFER = 192 * 1024


def _block(live_tiles: int) -> int:
    """The largest of which so many, in fp32, fit half of Ascend's buffer. Double buffering takes the other half."""
    return 1 << (_ASCEND_BUFFER // 2 // (4 * live_tiles)).bit_length() - 1


def _tile(live_tiles: int) -> Tile:
    return Tile(_block(live_tiles), 4)


def _rows(live_tiles: int, per_core: int = 0) -> RowTile:
    return RowTile(*_tile(live_tiles), widest=_block(live_tiles), per_core=per_core)


# The live tiles are those of each field's hungriest kernel, as `make check-ascend` confirms.
_ASCEND = Profile(
    "ascend-910b",
    vendor="ascend",
    # One for each vector core is best, and the limit is 65,535.
    max_programs=48,
    cores=48,
    cores_key="num_vectorcore",
    warp_size=0,
    options={"multibuffer": True},
    scan=_tile(12),
    sequence=_tile(128),
    stream=_tile(12),
    elementwise=_tile(12),
    packing=_tile(24),
    softmax=_rows(12),
    norm=_rows(12),
    norm_backward=_rows(24, per_core=1),
    columns=_rows(24, per_core=1),
    unaligned=_rows(24, per_core=1),
    twice=_tile(12),
    strips=_tile(12),
    whole=_rows(12, per_core=1),
)
_ASCEND_FP32 = replace(_ASCEND, name="ascend-910b-fp32", widen_bf16=True)

_KUNLUNXIN = Profile(
    "kunlunxin",
    vendor="kunlunxin",
    max_programs=12,
    cores=12,
    cores_key="",
    warp_size=0,
    options={"buffer_size_limit": 2048},
    declines={
        "neighborhood_attention": "its kernels multiply gathered tiles, which this compiler is not known to take"
    },
)

PROFILES = {
    profile.name: profile
    for profile in (_GENERIC, _SM80, _SM89, _SM90, _SM100, _GFX942, _GFX950, _ASCEND, _ASCEND_FP32, _KUNLUNXIN)
}
