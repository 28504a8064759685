"""The formula, in plain differentiable PyTorch. Time is quadratic in the context's length, and memory is linear."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rooftile.ops.attention.forest import ForestColumn, from_parents
from rooftile.ops.attention.heads import as_one_row, as_rows
from rooftile.ops.attention.reach import Reach, cut_at
from rooftile.runtime import records
from rooftile.runtime.devices import is_capturing
from rooftile.runtime.library import widen

# The count of queries whose scores are held at once.
_BLOCK = 512
# Short documents are computed together, up to this many tokens, since each call costs the host some time.
_GROUP = 128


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
    parents: Tensor | None = None,
) -> Tensor:
    """Compute attention. As in FlashAttention and eager models, probabilities are rounded before they multiply v."""
    bounds, documents = (None, None) if cu_seqlens is None else cut_at(cu_seqlens, q.shape[0] * q.shape[2])
    forest = None if parents is None or bounds is None else from_parents(parents, bounds)
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else scale
    return attend((q, k, v), sinks, Reach(causal, window, bounds, documents, None, forest), scale, softcap)


def attend(qkv: tuple[Tensor, ...], sinks: Tensor | None, reach: Reach, scale: float, softcap: float | None) -> Tensor:
    """Compute attention with the pattern `reach`, and return it in v's dtype."""
    batch, _, length, _ = qkv[0].shape
    scoring = _Scoring(sinks, reach.causal, reach.window, scale, softcap)
    if reach.bounds is None or reach.documents is None:
        places = _Places(torch.arange(length, device=qkv[0].device))
        return _in_blocks(qkv[0], places, _Keys(qkv[1], qkv[2], reach.present, places), scoring, length > _BLOCK)
    numbers = torch.arange(batch * length, device=qkv[0].device)
    document = torch.searchsorted(reach.bounds, numbers, right=True) - 1
    inside = ((document > 0) & (document + 1 < reach.documents))[None]
    present = inside if reach.present is None else inside & reach.present.flatten()
    places = _Places(numbers, document, document + 1)
    if reach.forest is not None:
        offset, rank, end = (
            reach.forest[document, int(x)] for x in (ForestColumn.OFFSET, ForestColumn.RANK, ForestColumn.END)
        )
        places = _Places(numbers - reach.bounds[document] + offset, rank, end)
    # Tokens outside every document may hold anything, even NaN, so they are zeroed.
    q, k, v = [as_one_row(x).where(inside[..., None], 0) for x in qkv]
    keys = _Keys(k, v, present, places)
    if batch * length <= _BLOCK or torch.compiler.is_compiling() or q.is_meta or is_capturing(q.device):
        return as_rows(_in_blocks(q, places, keys, scoring, batch * length > _BLOCK), batch, length)
    sizes = reach.bounds.diff().tolist()
    parents = [-1] * len(sizes) if reach.forest is None else reach.forest[:, ForestColumn.PARENT].tolist()
    return as_rows(_in_groups(q, keys, scoring, sizes, parents), batch, length)


class _Places(NamedTuple):
    """Each token's position, counting its ancestors' tokens, and its document's `rank` and `end` (see `forest.py`).

    A key is visible to the documents whose ranks lie from the key's `rank` up to its `end`.
    """

    position: Tensor
    rank: Tensor | None = None
    end: Tensor | None = None


class _Keys(NamedTuple):
    k: Tensor
    v: Tensor
    present: Tensor | None
    places: _Places


class _Scoring(NamedTuple):
    sinks: Tensor | None
    causal: bool
    window: int | None
    scale: float
    softcap: float | None


def _in_groups(q: Tensor, keys: _Keys, scoring: _Scoring, sizes: list[int], parents: list[int]) -> Tensor:
    """Compute attention for one group of documents at a time, over only the group's own keys and its ancestors'."""
    columns = [(x, x.split(sizes, 2 if x.dim() == 4 else -1)) for x in (q, *records.tensors(keys))]

    def of_documents(numbers: list[int]) -> list[Tensor]:
        return [torch.cat([parts[i] for i in numbers], 2 if x.dim() == 4 else -1) for x, parts in columns]

    outputs = []
    for group in _groups(sizes):
        seen = set(group)
        for number in group:
            while (number := parents[number]) >= 0 and number not in seen:
                seen.add(number)
        queries, *own = of_documents(group)
        theirs = own if len(seen) == len(group) else of_documents(sorted(seen))[1:]
        their_keys = records.with_tensors(keys, tuple(theirs))
        outputs.append(_in_blocks(queries, _Places(*own[3:]), their_keys, scoring, theirs[0].shape[2] > _GROUP))
    return torch.cat(outputs, 2)


def _groups(sizes: list[int]) -> list[list[int]]:
    """Join adjacent documents, into groups that are one document or at most `_GROUP` tokens."""
    groups: list[list[int]] = []
    tokens = _GROUP
    for number, size in enumerate(sizes):
        if size and tokens + size > _GROUP:
            groups.append([])
            tokens = 0
        if size:
            groups[-1].append(number)
            tokens += size
    return groups


def _in_blocks(q: Tensor, places: _Places, keys: _Keys, scoring: _Scoring, recompute: bool) -> Tensor:
    """Compute masked attention. With `recompute`, queries go a block at a time, and backward recomputes the scores."""
    k, v, present, theirs = keys

    def block(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, first: int) -> Tensor:
        own = slice(first, first + q.shape[2])
        distance = places.position[own, None] - theirs.position
        seen = distance >= 0 if scoring.causal else torch.ones_like(distance, dtype=torch.bool)
        if scoring.window is not None:
            seen = seen & (distance.abs() < scoring.window)
        if places.rank is not None and theirs.rank is not None and theirs.end is not None:
            seen = seen & (theirs.rank <= places.rank[own, None]) & (places.rank[own, None] < theirs.end)
        if present is not None:
            seen = seen & present[:, None, None]
        with torch.autocast(q.device.type if not q.is_meta else "cpu", enabled=False):
            scores = _grouped_matmul(widen(q), widen(k).mT) * scoring.scale
            if scoring.softcap is not None:
                scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
            return _grouped_matmul(_softmax(scores, seen, sinks).to(v.dtype), v)

    sinks = scoring.sinks
    if not recompute:
        return block(q, k, v, sinks, 0)
    recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([recomputed(x, k, v, sinks, _BLOCK * i) for i, x in enumerate(q.split(_BLOCK, 2))], 2)


def _softmax(scores: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax of the visible scores, with the sink as one more column.

    If a query sees no key, the sink takes all the probability, so that the output is zero.
    """
    sink = scores.new_full((1,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    sink = sink[:, None, None].where(seen.any(-1, keepdim=True), 0).expand(*scores.shape[:3], 1)
    return torch.cat([scores.where(seen, -torch.inf), sink], -1).softmax(-1)[..., :-1]


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, where adjacent heads of `a` share one head of `b`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // max(1, b.shape[1]) * rows, inner)
    return (stacked @ b).view(batch, heads, rows, b.shape[3])
