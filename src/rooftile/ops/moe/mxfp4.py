"""MXFP4 as GPT-OSS's checkpoints store it: groups of 32 four-bit floats, each group with a power of 2 as its scale."""

import math

import torch
from torch import Tensor

from rooftile.ops.lora.four_bits import Codebook, Format
from rooftile.ops.moe.packed import PackedStack, Packing

GROUP = 32
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_VALUES = [sign * magnitude for sign in (1.0, -1.0) for magnitude in _MAGNITUDES]
_SCALES = [*(2.0 ** (code - 127) for code in range(255)), math.nan]


def stack_of(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> PackedStack:
    """Wrap MXFP4 bytes as (experts, inputs, outputs) weights. `scales` is (experts, outputs, groups)."""
    experts, outputs, groups = scales.shape
    values, powers = (scales.new_tensor(table, dtype=torch.float32) for table in (_VALUES, _SCALES))
    books = Codebook(GROUP, values, scales.flatten()), Codebook(table=powers)
    form = Format(experts * outputs, groups * GROUP, dtype, *books, low_first=True)
    return PackedStack(Packing(blocks.flatten(), form, (experts, outputs, groups * GROUP), transposed=True))
