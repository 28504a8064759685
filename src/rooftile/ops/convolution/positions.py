"""Each token's place in its document. Finding it never waits for the device."""

import torch
from torch import Tensor

from rooftile.ops.attention.reach import cut_at


def positions_from(cu_seqlens: Tensor, batch: int, length: int, most: int) -> Tensor:
    """Count the tokens of its own document before each token, up to `most`. A token outside every document gets -1."""
    bounds, _ = cut_at(cu_seqlens.long(), batch * length, torch.int64)
    token = torch.arange(batch * length, device=bounds.device)
    following = torch.searchsorted(bounds, token, right=True)
    inside = (token >= bounds[1]) & (token < bounds[-2])
    return torch.where(inside, (token - bounds[following - 1]).clamp(max=most), -1).int().view(batch, length)
