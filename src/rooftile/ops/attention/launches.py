"""Launches flash attention, document by document.

A program owns `ROWS` positions of one head of one document, and steps through the positions that they attend to or are
attended by, `BLOCK` at a time. The only other documents that it reads are that document's ancestors or descendants.
Backward has one kernel that owns queries and one that owns keys, so it needs no atomics. If there are too few keys to
fill the device, several programs own each key. Each takes a part of the query heads, and their sums are then added.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rooftile.ops.attention import plans
from rooftile.ops.attention.heads import Saved, adjacent, with_strides
from rooftile.ops.attention.reach import Reach
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import MIN_ROW, ceil_div, next_power_of_2

LOG2E = math.log2(math.e)
# Up to this many heads run side by side. More would push each other's keys out of L2.
_TOGETHER = 16
_Launcher = Launcher[plans.AttentionTiles]


class Scoring(NamedTuple):
    #: The scale must be positive.
    scale: float
    softcap: float | None


def forward(
    launcher: _Launcher,
    out: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    reach: Reach,
    scoring: Scoring,
) -> None:
    q, k, v = adjacent(q), adjacent(k), adjacent(v)
    launch = partial(_launch, launcher, reach, scoring)
    vectors = [out[1], None if sinks is None else sinks.contiguous()]
    launch(launcher.kernels._attend, launcher.tiles.attend, q.shape[1], [q, k, v, out[0]], vectors)


def backward(
    launcher: _Launcher, out: Gradients, grad: Tensor, saved: Saved, reach: Reach, scoring: Scoring, needs: list[bool]
) -> None:
    """Launch the backward kernels. `needs` says which of q, k, v and the sinks need gradients.

    The sinks' gradient comes entirely from each query's mean gradient, so those means are then computed exactly.
    """
    (d_q, d_k, d_v, sums), kernels, tiles = out, launcher.kernels, launcher.tiles
    q, k, v, output, grad = map(adjacent, (*saved[:4], grad))
    launch, vectors = partial(_launch, launcher, reach, scoring), [saved.lse.contiguous(), sums]
    heads = [q, k, v, output, grad, d_q]
    launch(kernels._query_gradient, tiles.query_gradient, q.shape[1], heads, vectors, EXACT=needs[3])
    parts = _parts(launcher, q, k, v)
    keys, values = (x if x is None or parts == 1 else _split(launcher, x, parts) for x in (d_k, d_v))
    for key, value in [(keys, None), (None, values)] if q.shape[3] > plans.BOTH_GRADIENTS else [(keys, values)]:
        if key is not None or value is not None:
            heads = [q, k, v, grad, key, value]
            launch(kernels._key_gradients, tiles.key_gradients, k.shape[1] * parts, heads, [sums, parts], parts)
    for split, gradient in (keys, d_k), (values, d_v):
        if split is not gradient:
            _add_parts(launcher, split, gradient, parts)


def _parts(launcher: _Launcher, q: Tensor, k: Tensor, v: Tensor) -> int:
    """Return the fewest equal parts of each key's query heads that give the device enough programs."""
    tile = plans.tile_for(launcher.tiles.key_gradients, max(_padded(q), _padded(v)), q.itemsize)
    programs, group = k.shape[0] * k.shape[1] * ceil_div(k.shape[2], tile.rows), q.shape[1] // k.shape[1]
    wanted = launcher.tiles.key_programs_per_core * launcher.profile.cores
    return next((parts for parts in range(1, group) if group % parts == 0 and programs * parts >= wanted), group)


def _split(launcher: _Launcher, gradient: Tensor, parts: int) -> Tensor:
    batch, heads, length, channels = gradient.shape
    return launcher.scratch((batch, heads * parts, length, channels), gradient.dtype)


def _add_parts(launcher: _Launcher, split: Any, out: Any, parts: int) -> None:
    batch, heads, length, channels = out.shape
    args, vec = with_strides([split, out])
    plan = plans.plan_of_sums(launcher.profile, batch * heads, length, _padded(out))
    args += parts, batch * heads, heads, length
    launcher.launch(launcher.kernels._add_parts, plan, *args, CHANNELS=channels, VEC=vec)


def _launch(
    launcher: _Launcher,
    reach: Reach,
    scoring: Scoring,
    kernel: Any,
    tiles: dict[int, plans.ScoreTile],
    owned_heads: int,
    heads: list[Any],
    vectors: list[Any],
    parts: int = 1,
    **constants: Any,
) -> None:
    """Launch one attention kernel. `heads` begins with q, k and v, and the programs divide `owned_heads` heads."""
    (q, k, v), (scale, cap) = heads[:3], scoring
    length, planes = q.shape[2], q.shape[0] * owned_heads
    sizes = {"CHANNELS": q.shape[3], "PADDED": _padded(q), "V_CHANNELS": v.shape[3], "V_PADDED": _padded(v)}
    tile = plans.tile_for(tiles, max(sizes.values()), q.itemsize)
    plan = plans.plan(launcher.profile, tile, planes, length, 0 if reach.bounds is None else len(reach.bounds))
    before = min(reach.window or length, length) - 1
    args, vec = with_strides(heads)
    present = None if reach.present is None else reach.present.contiguous()
    args += *vectors, reach.bounds, reach.documents, present, reach.forest
    args += planes, math.gcd(planes, _TOGETHER), q.shape[1], q.shape[1] // k.shape[1] // parts, length
    args += before, 0 if reach.causal else before, scale, cap and scale / cap, (cap or scale) * LOG2E
    launcher.launch(kernel, plan, *args, VEC=vec, **sizes, **constants)


def _padded(x: Tensor) -> int:
    return max(MIN_ROW, next_power_of_2(x.shape[3]))
