"""The formula, in plain differentiable PyTorch. Time is quadratic in the length, and memory is linear."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rooftile.ops.attention.heads import as_one_row, as_rows
from rooftile.ops.attention.reach import Reach, cut_at
from rooftile.runtime.library import widen

# The queries whose scores are held at once.
_BLOCK = 512


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """As in flash attention and in eager models, the probabilities are rounded before they multiply v."""
    cuts = () if cu_seqlens is None else cut_at(cu_seqlens, q.shape[0] * q.shape[2])
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else scale
    return attend((q, k, v), sinks, Reach(causal, window, *cuts), scale, softcap)


def attend(qkv: tuple[Tensor, ...], sinks: Tensor | None, reach: Reach, scale: float, softcap: float | None) -> Tensor:
    """The result has v's dtype."""
    batch, _, length, _ = qkv[0].shape
    present, document = reach.present, None
    if reach.bounds is not None and reach.documents is not None:
        qkv = tuple([as_one_row(x) for x in qkv])
        document = torch.searchsorted(reach.bounds, torch.arange(batch * length, device=qkv[0].device), right=True)
        inside = ((document > 1) & (document < reach.documents))[None]
        present = inside if present is None else inside & present.flatten()
        # What lies outside every document may hold anything.
        qkv = tuple([x.where(inside[..., None], 0) for x in qkv])

    def block(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, first: int) -> Tensor:
        own = slice(first, first + q.shape[2])
        keys = torch.arange(k.shape[2], device=q.device)
        distance = keys[own, None] - keys
        seen = distance >= 0 if reach.causal else torch.ones_like(distance, dtype=torch.bool)
        if reach.window is not None:
            seen = seen & (distance.abs() < reach.window)
        if document is not None:
            seen = seen & (document[own, None] == document)
        if present is not None:
            seen = seen & present[:, None, None]
        with torch.autocast(q.device.type if not q.is_meta else "cpu", enabled=False):
            scores = _grouped_matmul(widen(q), widen(k).mT) * scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            return _grouped_matmul(_softmax(scores, seen, sinks).to(v.dtype), v)

    q, k, v = qkv
    if q.shape[2] <= _BLOCK:
        output = block(q, k, v, sinks, 0)
    else:
        recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
        output = torch.cat([recomputed(x, k, v, sinks, _BLOCK * i) for i, x in enumerate(q.split(_BLOCK, 2))], 2)
    return output if document is None else as_rows(output, batch, length)


def _softmax(scores: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """The sink is one more column. For a query that sees no key it takes everything, so that the output is zero."""
    sink = scores.new_full((1,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    sink = sink[:, None, None].where(seen.any(-1, keepdim=True), 0).expand(*scores.shape[:3], 1)
    return torch.cat([scores.where(seen, -torch.inf), sink], -1).softmax(-1)[..., :-1]


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Adjacent heads of `a` share a head of `b`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // max(1, b.shape[1]) * rows, inner)
    return (stacked @ b).view(batch, heads, rows, b.shape[3])
