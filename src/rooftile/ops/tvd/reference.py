"""The formula, in plain differentiable PyTorch."""

import torch
from torch import Tensor

from rooftile.runtime.library import widen


def tvd(
    p: Tensor, q: Tensor, labels: Tensor | None = None, *, reduction: str = "batchmean", ignore_index: int = -100
) -> Tensor:
    kept = p.new_ones(p.shape[:-1], dtype=torch.bool) if labels is None else labels.long() != ignore_index
    distance = (widen(p) - widen(q)).where(kept[..., None], 0).abs() / 2
    if reduction == "none":
        return distance
    if reduction == "sum":
        return distance.sum()
    return distance.sum() / (kept.sum() * (p.shape[-1] if reduction == "mean" else 1)).clamp_min(1)
