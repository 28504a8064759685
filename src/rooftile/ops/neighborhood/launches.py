"""Launches flash attention over a band of keys.

With dilation, the positions congruent to g form a sequence of their own, called a group. A program owns `ROWS`
positions of one group, and steps through the positions in their windows, `BLOCK` at a time. Backward has one kernel
that owns queries and one that owns keys, so it needs no atomics.
"""

from typing import Any, NamedTuple

from torch import Tensor

from rooftile.ops.attention.heads import Saved, adjacent, with_strides
from rooftile.ops.neighborhood import plans
from rooftile.runtime.launch import Launcher
from rooftile.runtime.library import Gradients
from rooftile.runtime.tiling import ceil_div, next_power_of_2

_Launcher = Launcher[plans.BandTile]


class Band(NamedTuple):
    """A query's window: it sees `before` earlier keys and `after` later keys of its own dilation group."""

    before: int
    after: int
    #: Whether the window slides inward at the ends.
    shift: bool
    dilation: int
    scale: float


def forward(launcher: _Launcher, out: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, band: Band) -> None:
    _run(launcher, launcher.kernels._forward, [*map(adjacent, (q, k, v)), out[0]], [out[1]], band)


def backward(launcher: _Launcher, out: Gradients, grad: Tensor, saved: Saved, band: Band) -> None:
    (d_q, d_k, d_v), sums = out, [saved.lse.contiguous(), saved.lse.new_empty(saved.lse.shape)]
    q, k, v, output, grad = map(adjacent, (*saved[:4], grad))
    if d_q is not None or d_k is not None:
        _run(launcher, launcher.kernels._query_gradient, [q, k, v, output, grad, d_q], sums, band)
    if d_k is not None or d_v is not None:
        _run(launcher, launcher.kernels._key_gradients, [q, k, v, grad, d_k, d_v], sums, band)


def _run(launcher: _Launcher, kernel: Any, tensors: list[Any], sums: list[Tensor], band: Band) -> None:
    q = tensors[0]
    if not q.numel():
        return
    batch, heads, length, channels = q.shape
    args, vec = with_strides(tensors)
    dilation = min(band.dilation, length)
    lines, longest, padded = batch * heads * dilation, ceil_div(length, dilation), max(16, next_power_of_2(channels))
    plan = plans.band(launcher.profile, launcher.tiles, lines, longest, padded, q.itemsize)
    steps = ceil_div(longest, plan.rows)
    args += *sums, ceil_div(lines * steps, plan.programs), lines * steps, heads, length, dilation, steps
    args += min(band.before, longest), min(band.after, longest), (band.before + band.after) * band.shift, band.scale
    launcher.launch(kernel, plan, *args, CHANNELS=channels, PADDED=padded, VEC=vec)
