"""The formula, in plain differentiable PyTorch. Each block of queries is scored against only its windows' keys."""

import torch
from torch import Tensor

from rooftile.runtime.library import widen

_BLOCK = 32


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    *,
    scale: float | None = None,
    border: str = "truncate",
    causal: bool = False,
) -> Tensor:
    length, device = q.shape[2], q.device
    if not q.numel():
        return q + k + v
    # Position g + dilation * j is number j of group g. The indices below are (group, block, place in the block).
    groups, longest = min(dilation, length), (length + dilation - 1) // dilation
    blocks = (longest + _BLOCK - 1) // _BLOCK
    g = torch.arange(groups, device=device)[:, None, None]
    last = (length - 1 - g) // dilation
    query = torch.arange(blocks * _BLOCK, device=device).view(blocks, _BLOCK).minimum(last)
    first = query - (kernel_size - 1 if causal else kernel_size // 2)
    if border == "shift" and not causal:
        first = first.clamp_min(0).minimum(last + 1 - kernel_size)
    key = first[..., :1].clamp_min(0) + torch.arange(min(kernel_size, longest) + _BLOCK - 1, device=device)
    offset = key[..., None, :] - first[..., None]
    seen = (offset >= 0) & (offset < kernel_size) & (key <= last)[..., None, :]

    keys = g + dilation * key.minimum(last)
    scores = _take(widen(q), g + dilation * query) @ _take(widen(k), keys).mT
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    output = scores.where(seen, -torch.inf).softmax(-1) @ _take(widen(v), keys)
    i = torch.arange(length, device=device)
    return _take(output.flatten(2, 4), i % dilation * (blocks * _BLOCK) + i // dilation).to(q.dtype)


def _take(x: Tensor, positions: Tensor) -> Tensor:
    """Select positions, with the kind of indexing whose backward is deterministic on this device."""
    return x.index_select(2, positions.flatten()).unflatten(2, positions.shape) if x.is_cpu else x[:, :, positions]
