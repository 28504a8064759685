"""The RMS norms of q and k and their rotate-half RoPE, as one pass in each direction. It saves only its inputs."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.norm.launches import written_dtype
from rooftile.ops.rope import launches, reference
from rooftile.ops.rope.launches import HeadNorm, NormedHeads, RopeTables
from rooftile.runtime import library
from rooftile.runtime.backends import Backend

# The count of channels is limited, because a program holds whole heads.
MAX_CHANNELS = 512


def normed_rope(
    heads: NormedHeads, cos: Tensor, sin: Tensor, norm: HeadNorm, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Apply `rms_norm` and then `rope` to q and k. The arguments must already be checked.

    Args:
        cos, sin: Rotate-half tables for whole heads, (1 or batch, length, channels).
        dtype: The results are cast to this dtype. If they would otherwise be fp32, the kernel does the cast.
    """
    backend = dispatch.select("rope", *heads, cos, sin)
    if backend == "torch" or cos.requires_grad or sin.requires_grad:
        q, k = reference.normed_rope(*heads, cos, sin, **norm._asdict())
    else:
        q, k = _NormedRoPE.apply(*heads, RopeTables(cos, sin), norm, dtype, backend)
    return (q, k) if dtype is None else (library.cast(q, dtype), library.cast(k, dtype))


class _NormedRoPE(torch.autograd.Function):
    recomputed = 2

    @staticmethod
    def recompute(ctx: Any) -> tuple[Tensor, Tensor]:
        *heads, cos, sin = ctx.saved_tensors
        return _normed_rope_forward(
            ctx.backend, heads[0], NormedHeads(*heads), RopeTables(cos, sin), ctx.norm, ctx.dtype
        )

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        rotation: RopeTables,
        norm: HeadNorm,
        dtype: torch.dtype | None,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(q, k, q_weight, k_weight, rotation.cos, rotation.sin)
        ctx.backend, ctx.norm, ctx.dtype = backend, norm, dtype
        return _normed_rope_forward(backend, q, NormedHeads(q, k, q_weight, k_weight), rotation, norm, dtype)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], g_q: Tensor, g_k: Tensor) -> library.Gradients:
        heads, rotation = NormedHeads(*saved[:4]), RopeTables(saved[4], saved[5])
        trains = any(ctx.needs_input_grad[2:4])
        d_q, d_k, d_weights = _normed_rope_backward(ctx.backend, g_q, g_k, heads, rotation, ctx.norm, trains)
        if d_weights is None:
            return d_q, d_k, None, None, None, None, None, None
        d_q_weight, d_k_weight = d_weights[0].to(heads.q_weight.dtype), d_weights[1].to(heads.k_weight.dtype)
        return d_q, d_k, d_q_weight, d_k_weight, None, None, None, None


@dispatch.ROPE.operator(launches.normed_forward, taped=True)
def _normed_rope_forward(
    backend: Backend, like: Tensor, heads: NormedHeads, rotation: RopeTables, norm: HeadNorm, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    def allocate(x: Tensor, weight: Tensor) -> Tensor:
        return library.allocate_heads(x, dtype=written_dtype(x.dtype, weight, norm.casting, dtype))

    return allocate(heads.q, heads.q_weight), allocate(heads.k, heads.k_weight)


@dispatch.ROPE.operator(launches.normed_backward, taped=True)
def _normed_rope_backward(
    backend: Backend, g_q: Tensor, g_k: Tensor, heads: NormedHeads, rotation: RopeTables, norm: HeadNorm, trains: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    d_weights = g_q.new_empty((2, g_q.shape[3]), dtype=torch.float32) if trains else None
    return library.allocate_heads(heads.q), library.allocate_heads(heads.k), d_weights
