"""Inputs for attention, and its definition."""

import itertools
from functools import partial

import torch
from harness import DEVICE, check, differentiate, poisoned, randn, tensor

import rooftile


def qkv(batch, length, heads=(4, 2), channels=(16, 16), dtype=torch.float32, sinks=False):
    sizes = {"q": (heads[0], channels[0]), "k": (heads[1], channels[0]), "v": (heads[1], channels[1])}
    inputs = {name: randn(batch, length, *size, dtype=dtype).transpose(1, 2) for name, size in sizes.items()}
    return inputs | ({"sinks": randn(heads[0]) + 1} if sinks else {})


def cuts(*bounds):
    return tensor(bounds, torch.int32)


def written_out(
    q, k, v, sinks=None, *, causal=True, scale=None, window=None, softcap=None, cu_seqlens=None, parents=None
):
    """Compute attention by its definition, under an explicit mask. In 16 bits this rounds as eager models do."""
    batch, heads, length, _ = q.shape
    bounds = range(0, batch * length + 1, length) if cu_seqlens is None else cu_seqlens.tolist()
    seen = torch.zeros(batch * length, batch * length, dtype=torch.bool)
    paths, reach = [], window or batch * length
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        earlier = [] if parents is None or parents[number] < 0 else paths[parents[number]]
        paths.append(torch.tensor([*map(int, earlier), *range(start, stop)], dtype=torch.int64))
        for place, i in enumerate(range(start, stop), len(earlier)):
            seen[i, paths[-1][max(0, place - reach + 1) : place + (1 if causal else reach)]] = True
    q, k, v = (x.transpose(0, 1).flatten(1, 2).repeat_interleave(heads // x.shape[1], 0) for x in (q, k, v))
    scores = (q @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)).to(torch.result_type(q, randn(1)))
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.where(seen.to(DEVICE), -1e30)
    sink = scores.new_full((heads,), -1e20) if sinks is None else sinks.to(scores.dtype)
    p = torch.cat([scores, sink[:, None, None].expand(-1, batch * length, 1)], 2).softmax(2)[..., :-1]
    return (p.to(v.dtype) @ v).unflatten(1, (batch, length)).transpose(0, 1)


def check_attention(inputs, **options):
    return check(partial(rooftile.attention, **options), partial(written_out, **options), inputs)


def means(values, dtype=torch.float32, function=rooftile.attention, upstream=None, sinks=None, **options):
    v = tensor(values, dtype).view(1, 1, -1, 1)
    inputs = {"q": torch.zeros_like(v), "k": torch.zeros_like(v), "v": v}
    inputs |= {} if sinks is None else {"sinks": tensor(sinks)}
    upstream = torch.ones_like(v) if upstream is None else tensor(upstream, dtype).view_as(v)
    with poisoned():
        found, _ = differentiate(partial(function, **options), inputs, [upstream])
    return {name: x.flatten() for name, x in found.items()}
