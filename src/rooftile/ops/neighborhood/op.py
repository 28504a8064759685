"""`neighborhood_attention`. Beside its inputs it saves the output and each row's logsumexp."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.attention.heads import MAX_LENGTH, Saved
from rooftile.ops.neighborhood import launches, reference
from rooftile.ops.neighborhood.launches import Band
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend

_MAX_CHANNELS = 256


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
    """Attention in which query i sees the keys i + t * dilation, for |t| <= kernel_size // 2.

    Args:
        q, k, v: (batch, heads, length, channels), with at most 256 channels.
        kernel_size: The keys that a query sees. It is odd.
        scale: Multiplies the scores. The default is `channels ** -0.5`.
        border: At the ends, "truncate" drops what falls outside and "shift" slides the window inward.
        causal: A query sees the `kernel_size` keys that end with its own, or as many as there are.
    """
    for name, x in ("q", q), ("k", k), ("v", v):
        checks.tensor(name, x)
    if q.dim() != 4 or q.shape[3] > _MAX_CHANNELS or q.shape[2] > MAX_LENGTH:
        limits = f"length <= {MAX_LENGTH}, channels <= {_MAX_CHANNELS}"
        raise ValueError(f"q must have shape (batch, heads, {limits}), got {tuple(q.shape)}")
    q, k, v = library.autocast(q), library.autocast(k), library.autocast(v)
    for name, x in ("k", k), ("v", v):
        checks.tensor(name, x, (q.dtype,), shape=q.shape, device=q.device)
    if checks.integer("kernel_size", kernel_size, 1) % 2 == 0:
        raise ValueError(f"kernel_size must be odd, got {kernel_size}")
    checks.integer("dilation", dilation, 1)
    checks.one_of("border", border, ("truncate", "shift"))
    shift = border == "shift" and not causal
    if shift and 0 < q.shape[2] < kernel_size * dilation:
        needed = f"kernel_size * dilation = {kernel_size * dilation}"
        raise ValueError(f"border='shift' needs a length of at least {needed}, got {q.shape[2]}")
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else checks.number("scale", scale)
    backend = dispatch.select("neighborhood_attention", q)
    if backend == "torch":
        return reference.neighborhood_attention(
            q, k, v, kernel_size, dilation, scale=scale, border=border, causal=causal
        )
    before, after = (kernel_size - 1, 0) if causal else (kernel_size // 2, kernel_size // 2)
    output: Tensor = _NeighborhoodAttention.apply(q, k, v, Band(before, after, shift, dilation, scale), backend)
    return output


class _NeighborhoodAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, band: Band, backend: Backend) -> Tensor:
        output, lse = _neighborhood_forward(backend, q, k, v, band)
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.backend, ctx.band = backend, band
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        needs = list(ctx.needs_input_grad[:3])
        return *_neighborhood_backward(ctx.backend, grad, Saved(*saved), ctx.band, needs), None, None


@dispatch.NEIGHBORHOOD.operator(launches.forward)
def _neighborhood_forward(backend: Backend, q: Tensor, k: Tensor, v: Tensor, band: Band) -> tuple[Tensor, Tensor]:
    return library.allocate_heads(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@dispatch.NEIGHBORHOOD.operator(launches.backward)
def _neighborhood_backward(
    backend: Backend, grad: Tensor, saved: Saved, band: Band, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    d_q, d_k, d_v = [library.allocate_heads(x) if need else None for x, need in zip(saved[:3], needs, strict=True)]
    return d_q, d_k, d_v
