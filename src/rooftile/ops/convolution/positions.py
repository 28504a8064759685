"""Computes each token's position in its document, without waiting for the device."""

import torch
from torch import Tensor

from rooftile.ops.attention.reach import cut_at


def positions_from(cu_seqlens: Tensor, batch: int, length: int, most: int) -> Tensor:
    """Return each token's position in its document, capped at `most`. A token outside every document gets -1."""
    bounds, _ = cut_at(cu_seqlens.long(), batch * length, torch.int64)
    token = torch.arange(batch * length, device=bounds.device)
    following = torch.searchsorted(bounds, token, right=True)
    inside = (token >= bounds[1]) & (token < bounds[-2])
    return torch.where(inside, (token - bounds[following - 1]).clamp(max=most), -1).int().view(batch, length)
