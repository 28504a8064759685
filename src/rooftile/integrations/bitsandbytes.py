"""Dequantising bitsandbytes' 4-bit weights with our kernel. Theirs takes up to three launches, and more host time."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.lora.four_bits import Codebook, Format, dequantize_four_bits
from rooftile.ops.moe.packed import PackedStack, Packing
from rooftile.runtime import records
from rooftile.runtime.tiling import ceil_div

NF4_GROUP = 64
_SCALES_GROUP = 256


class FourBits:
    """The `Quantization` of a weight with this `quant_state`."""

    def __init__(self, state: Any) -> None:
        self.state, self.shape = state, (state.shape[0], state.shape[1])

    def dequantize(self, packed: Tensor, dtype: torch.dtype | None) -> Tensor:
        return dequantize(packed, self.state, dtype)

    def tensors(self) -> list[Tensor]:
        state, outer = self.state, self.state.state2
        return [state.code, state.absmax, *([outer.code, outer.absmax, state.offset] if state.nested else [])]


def dequantize(packed: Tensor, state: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Dequantise as bitsandbytes' `dequantize_4bit` does. Call that on the `torch` back end or for an unusual state."""
    backend, dtype = dispatch.select("lora_linear", packed), dtype or state.dtype
    if backend == "torch" or (form := _format(packed, state, dtype)) is None:
        if dtype != state.dtype:
            settings = state.code, state.blocksize, state.quant_type, dtype, state.offset, state.state2
            state = type(state)(state.absmax, state.shape, *settings)
        matrix: Tensor = sys.modules["bitsandbytes.functional"].dequantize_4bit(packed, state)
        return matrix
    # For FSDP's sake, the bytes may be stored in a floating-point dtype.
    return dequantize_four_bits(backend, packed if packed.dtype == torch.uint8 else packed.view(torch.uint8), form)


def require_default_stream() -> None:
    """bitsandbytes launches its quantising kernels on the default stream, where they would race with another's work."""
    if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
        raise RuntimeError("bitsandbytes quantises only on the default CUDA stream. Load outside torch.cuda.stream().")


def in_nf4(stack: Tensor) -> PackedStack:
    """Quantise stacked expert weights as `quantize_4bit` does with nested scales.

    That function counts elements in 32 bits, so it gets one expert at a time.
    """
    functional = importlib.import_module("bitsandbytes.functional")
    experts, rows, cols = stack.shape
    codes = stack.new_empty((experts, rows * cols // 2), dtype=torch.uint8)
    scales = stack.new_empty((experts, rows * cols // NF4_GROUP), dtype=torch.float32)
    for i, matrix in enumerate(stack):
        packed, state = functional.quantize_4bit(matrix.contiguous(), blocksize=NF4_GROUP, quant_type="nf4")
        codes[i], scales[i] = packed.flatten(), state.absmax
    offset = scales.mean()
    scale_codes, outer = functional.quantize_blockwise(scales.flatten() - offset, blocksize=_SCALES_GROUP)
    books = Codebook(NF4_GROUP, state.code, scale_codes), Codebook(_SCALES_GROUP, outer.code, outer.absmax)
    form = Format(experts * rows, cols, stack.dtype, *books, offset)
    return PackedStack(Packing(codes.flatten(), form, (experts, rows, cols)))


def _format(packed: Tensor, state: Any, dtype: torch.dtype) -> Format | None:
    (rows, cols), group, outer = state.shape, state.blocksize, state.state2
    groups, rest = divmod(rows * cols, group)
    if rest or not groups or packed.shape[1:] != (1,) or 2 * packed.numel() * packed.itemsize != rows * cols:
        return None
    form = Format(rows, cols, dtype, Codebook(group, state.code, state.absmax))
    expected = [(torch.float32, 16), (torch.uint8 if state.nested else torch.float32, groups)]
    if state.nested:
        form = form._replace(scales=Codebook(outer.blocksize, outer.code, outer.absmax), offset=state.offset)
        expected += (torch.float32, 256), (torch.float32, ceil_div(groups, outer.blocksize)), (torch.float32, 1)
    tensors = records.tensors(form)
    usual = [(x.dtype, x.numel()) for x in tensors if x.device == packed.device and x.is_contiguous()] == expected
    return form if usual and packed.is_contiguous() else None
