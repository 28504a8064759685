"""The formula, in plain PyTorch. It copies each row's keys and values out of the cache."""

import torch
from torch import Tensor

from rooftile.ops.attention.launches import Scoring
from rooftile.ops.decoding.places import Places
from rooftile.runtime.library import widen


def decode(
    qkv: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    sinks: Tensor | None,
    places: Places,
    window: int | None,
    scoring: Scoring,
) -> Tensor:
    (q, *new), (start, length, own) = qkv, places.rows[:, :, None].unbind(1)
    slot = own[:, 0] + places.step
    for pool, x in zip(cache, new, strict=True):
        pool.index_copy_(0, slot, x.where(places.live[:, None, None], pool[slot]))
    positions, last = torch.arange(places.longest + places.room, device=q.device), length + places.step
    seen = (positions <= last) & (positions > (last - window if window else -1)) & places.live[:, None]
    slots = torch.where(positions < length, start + positions, own + positions - length).where(seen, 0)
    # A slot that the row does not see may hold anything, even NaN, so it is zeroed.
    keys, values = (pool[slots].where(seen[..., None, None], 0).transpose(1, 2) for pool in cache)
    with torch.autocast(q.device.type, enabled=False):
        scores = widen(q).unflatten(1, (keys.shape[1], -1)) @ widen(keys).mT * scoring.scale
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        sink = scores.new_full(q.shape[1:2], -torch.inf) if sinks is None else sinks.to(scores.dtype)
        sink = sink.where(places.live[:, None], 0).view(*scores.shape[:3], 1)
        p = torch.cat([scores.where(seen[:, None, None], -torch.inf), sink], 3).softmax(3)[..., :-1]
        return (p.to(values.dtype) @ values).flatten(1, 2)
