"""Flash attention over a band.

Under dilation, the positions congruent to g are a sequence of their own: a group. A program owns `ROWS` positions of
one group, and steps through those within their reach, `BLOCK` at a time. Backward has one kernel that owns queries and
one that owns keys, so nothing is added by atomics.
"""

import math
from typing import Any

from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted


def attention_forward(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, before: int, after: int, shift: bool, dilation: int,
    scale: float, out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    _run(kernels._forward, [q, k, v, out], [lse], before, after, shift, dilation, scale)


def attention_backward(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, grad: Tensor, before: int,
    after: int, shift: bool, dilation: int, scale: float, needs: list[bool], d_q: Tensor, d_k: Tensor, d_v: Tensor,
) -> None:  # fmt: skip
    options, sums = (before, after, shift, dilation, scale), [lse.contiguous(), lse.new_empty(lse.shape)]
    q, k, v, grad = map(_adjacent, (q, k, v, grad))
    if needs[0] or needs[1]:
        _run(kernels._query_gradient, [q, k, v, output, grad, wanted(d_q)], sums, *options)
    if needs[1] or needs[2]:
        _run(kernels._key_gradients, [q, k, v, grad, wanted(d_k), wanted(d_v)], sums, *options)


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _run(
    kernel: Any, tensors: list[Any], sums: list[Tensor], before: int, after: int, shift: bool,
    dilation: int, scale: float,
) -> None:  # fmt: skip
    q = tensors[0]
    if not q.numel():
        return
    batch, heads, length, channels = q.shape
    tensors = [None if x is None else _adjacent(x) for x in tensors]
    strides = [(0, 0, 0) if x is None else x.stride()[:3] for x in tensors]
    dilation = min(dilation, length)
    longest = tiling.ceil_div(length, dilation)
    padded = max(16, tiling.next_power_of_2(channels))
    plan = tiling.band(profile_for(q.device), batch * heads * dilation, longest, padded, q.itemsize)
    steps = tiling.ceil_div(longest, plan.rows)
    tasks = batch * heads * dilation * steps
    launch(
        kernel, plan, q.device, *(part for x, s in zip(tensors, strides, strict=True) for part in (x, *s)), *sums,
        tiling.ceil_div(tasks, plan.programs), tasks, heads, length, dilation, steps, min(before, longest),
        min(after, longest), before + after if shift else 0, scale,
        CHANNELS=channels, PADDED=padded, VEC=layout.vector(channels, *(math.gcd(*s) for s in strides)),
    )  # fmt: skip
