"""Computes the experts' weight gradients with PyTorch's grouped matmul, which beats our Triton kernel on Hopper."""

import torch
from torch import Tensor

from rooftile.ops.moe.operands import SortedRows
from rooftile.runtime.devices import profile_for

# PyTorch's tiles are this wide, so a bias or an adapter would leave them nearly empty.
_NARROWEST = 128
_MOST_EXPERTS = 1023


def serves(starts: Tensor, left: SortedRows, right: SortedRows) -> bool:
    if not profile_for(starts.device).grouped_matmul or len(starts) - 1 > _MOST_EXPERTS or not left.height:
        return False
    return _suits(left) and _suits(right)


def sum_outer_products(starts: Tensor, left: SortedRows, right: SortedRows) -> Tensor:
    """Return each expert's `left.T @ right`. The first expert's rows must start at row 0."""
    return torch._grouped_mm(left.gathered().T, right.gathered(), offs=starts[1:])


def _suits(x: SortedRows) -> bool:
    data, width = x.data, x.data.shape[1]
    dense = x.order is not None or (data.is_contiguous() and data.data_ptr() % 16 == 0)
    fits = width >= _NARROWEST and width % 8 == 0 and x.height * width < 2**31
    return dense and fits and data.dtype == torch.bfloat16
