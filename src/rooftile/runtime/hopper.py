"""The host's side of the matmuls in Gluon: their tile, where they run, and the descriptors of their operands."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rooftile.runtime.launch import Launcher, descriptor_like
from rooftile.runtime.tiling import Plan, ceil_div

#: A tile's rows and columns, a warpgroup's share of the rows, the terms of one step, and an epilogue's columns.
ROWS, COLS, HALF, DEPTH, STRIP = 128, 256, 64, 64, 64
# Gluon is experimental, and changes between releases. These are the ones whose kernels have passed on a GPU.
_KNOWN_TRITONS = "3.6.", "3.9."
_DTYPES = torch.bfloat16, torch.float16


def runs_on(launcher: Launcher[Any]) -> bool:
    return launcher.profile.gluon and _can_compile(launcher.device)


@cache
def _can_compile(device: torch.device) -> bool:
    """Triton's interpreter does not run Gluon."""
    triton = import_module("triton")
    return triton.__version__.startswith(_KNOWN_TRITONS) and not triton.knobs.runtime.interpret


def are_describable(dtype: torch.dtype, *tensors: Tensor) -> bool:
    """Whether the tensors have this 16-bit dtype, and evenly spaced rows that each start at a multiple of 16 bytes."""
    for x in tensors:
        (rows, cols), (pitch, step) = _as_matrix(x)
        if x.dtype != dtype or (x.dim() != 2 and not x.is_contiguous()) or not 0 < rows < 2**30:
            return False
        if step != 1 or (pitch | cols) % 8 or x.data_ptr() % 16 or not 0 < cols <= pitch:
            return False
    return dtype in _DTYPES


def _as_matrix(x: Tensor) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shape and strides of a matrix, or of all the rows of a contiguous tensor."""
    return (x.shape, x.stride()) if x.dim() == 2 else ((x.shape[:-1].numel(), x.shape[-1]), (x.shape[-1], 1))


def described(x: Tensor | None, rows: int = HALF, cols: int = STRIP) -> Any:
    """Return a descriptor through which a kernel copies blocks of this size, or None for None."""
    return None if x is None else _descriptor(x, *_as_matrix(x), (rows, cols))


def described_in_runs(x: Tensor, rows: int, cols: int) -> Any:
    """Return a descriptor whose copies give zeros after the last row of a run that the kernel chooses."""
    ragged = import_module("triton.tools.ragged_tma").create_ragged_descriptor(x, [rows, cols])
    return _descriptor(x, ragged.shape, ragged.strides, (1, 1, rows, cols))


def _descriptor(x: Tensor, shape: Any, strides: Any, block: tuple[int, ...]) -> Any:
    return descriptor_like(_example(x.dtype, block), base=x, shape=shape, strides=strides)


@cache
def _example(dtype: torch.dtype, block: tuple[int, ...]) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(block))
    return TensorDescriptor.from_tensor(torch.empty(block, dtype=dtype, device="cpu"), list(block), layout)


def plan(launcher: Launcher[Any], tiles: int) -> Plan:
    return Plan(min(tiles, launcher.profile.cores), COLS, 4)


def waste(launcher: Launcher[Any], rows: int, cols: int, blocks: int) -> float:
    """Return the share by which unfilled tiles, and idle cores in the last wave of tiles, lengthen a matmul."""
    cores = launcher.profile.cores
    return ceil_div(ceil_div(rows, ROWS) * blocks, cores) * cores * ROWS * COLS / (rows * cols) - 1
