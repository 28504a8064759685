"""`attention`. For backward it saves its inputs, its output and each query's logsumexp."""

import warnings
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.attention import forest, launches, plans, reference, vendor
from rooftile.ops.attention.heads import MAX_LENGTH, Saved, as_one_row, as_rows
from rooftile.ops.attention.launches import Scoring
from rooftile.ops.attention.reach import Reach, check_cu_seqlens, cut_at
from rooftile.runtime import backends, checks, library
from rooftile.runtime.backends import Backend
from rooftile.runtime.devices import profile_for

MAX_CHANNELS = 512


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
    max_seqlen: int | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """Softmax attention that spends nothing on the keys that a query does not see.

    Args:
        q: (batch, heads, length, channels), with at most 512 channels.
        k, v: (batch, key heads, length, channels), where adjacent heads of q share one. v may have other channels.
        scale: Multiplies the scores. The default is `channels ** -0.5`.
        window: Query i sees only keys j with |i - j| < window.
        softcap: The scaled scores become `softcap * tanh(scores / softcap)`.
        sinks: (heads,). Each adds its exponential to its softmaxes' denominators.
        cu_seqlens: Cuts the batch's tokens, end to end, into documents that do not see each other. Tokens before its
            first entry or past its last give zeros.
        max_seqlen: A hint, which today's kernels do not need.
        parents: (documents,). The index of the earlier document that each one continues, or -1. Its queries also see
            that parent and the parent's ancestors, and a window counts along that path.
    """
    q, k, v = checked_heads(q, k, v)
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be a bool, got {type(causal).__name__}")
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else checks.number("scale", scale)
    if window is not None:
        checks.integer("window", window, 1)
    if softcap is not None:
        softcap = checks.divisor("softcap", softcap)
        checks.number("scale / softcap", scale / softcap)
    if sinks is not None:
        checks.tensor("sinks", sinks, shape=q.shape[1:2], device=q.device)
    if max_seqlen is not None:
        checks.integer("max_seqlen", max_seqlen, 0)
    if parents is not None and (cu_seqlens is None or not causal):
        raise ValueError("parents needs cu_seqlens and causal=True")
    if cu_seqlens is None:
        return attend((q, k, v), sinks, Reach(causal, window), scale, softcap)
    check_cu_seqlens(cu_seqlens, q.device)
    if parents is not None:
        checks.tensor("parents", parents, (torch.int32, torch.int64), shape=[cu_seqlens.shape[0] - 1], device=q.device)
    bounds, documents = cut_at(cu_seqlens, q.shape[0] * q.shape[2])
    table = None if parents is None else forest.from_parents(parents, bounds)
    return attend((q, k, v), sinks, Reach(causal, window, bounds, documents, None, table), scale, softcap)


def attend(qkv: tuple[Tensor, ...], sinks: Tensor | None, reach: Reach, scale: float, softcap: float | None) -> Tensor:
    """Run `attention` on arguments that are already checked, with an attention pattern that many layers can share."""
    q, k, v = qkv
    batch, _, length, _ = q.shape
    backend = dispatch.select("attention", q)
    if backend == "torch" or not (q.numel() and v.numel()) or _too_wide(q, v):
        return library.cast(reference.attend((q, k, library.widen(v)), sinks, reach, scale, softcap), v.dtype)
    if scale <= 0:
        # The kernels take each row's maximum before they scale it, which is only right for a positive scale.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if sinks is None and softcap is None and vendor.serves(q, k, v, reach):
        return vendor.attend(q, k, v, reach.causal, scale)
    joined = reach.bounds is not None and batch > 1
    if joined:
        q, k, v = as_one_row(q), as_one_row(k), as_one_row(v)
    sinks = None if sinks is None else sinks.float()
    output: Tensor = _Attention.apply(q, k, v, sinks, reach, Scoring(scale, softcap), backend)
    return as_rows(output, batch, length) if joined else output


def _too_wide(q: Tensor, v: Tensor) -> bool:
    channels = max(q.shape[3], v.shape[3])
    return q.dtype == torch.float32 and _declines_fp32(q.device, int(channels))


@backends.constant
def _declines_fp32(device: torch.device, channels: int) -> bool:
    most = plans.TUNING.tiles(profile_for(device), "triton").fp32_channels
    if channels > most:
        warnings.warn(f"rooftile: on this card, fp32 attention of over {most} channels runs in PyTorch", stacklevel=1)
    return channels > most


def checked_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Check q, k and v, and return them cast as autocast would for `scaled_dot_product_attention`."""
    for name, x in ("q", q), ("k", k), ("v", v):
        checks.tensor(name, x)
        if x.dim() != 4 or x.shape[3] > MAX_CHANNELS:
            needed = f"(batch, heads, length, channels <= {MAX_CHANNELS})"
            raise ValueError(f"{name} must have shape {needed}, got {tuple(x.shape)}")
    batch, heads, length, channels = q.shape
    if batch * length > MAX_LENGTH:
        raise ValueError(f"q must have at most {MAX_LENGTH} tokens, got {batch} rows of {length}")
    if heads % k.shape[1] if k.shape[1] else heads:
        raise ValueError(f"k must have a count of heads that divides q's {heads}, got {k.shape[1]}")
    q, k, v = library.autocast(q), library.autocast(k), library.autocast(v)
    checks.tensor("k", k, (q.dtype,), shape=(batch, k.shape[1], length, channels), device=q.device)
    checks.tensor("v", v, (q.dtype,), shape=(*k.shape[:3], v.shape[3]), device=q.device)
    return q, k, v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        reach: Reach,
        scoring: Scoring,
        backend: Backend,
    ) -> Tensor:
        output, lse = _attention_forward(backend, q, k, v, sinks, reach, scoring)
        ctx.save_for_backward(q, k, v, output, lse, sinks, *reach[2:])
        ctx.backend, ctx.scoring, ctx.causal, ctx.window = backend, scoring, reach.causal, reach.window
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        heads, sinks, reach = Saved(*saved[:5]), saved[5], Reach(ctx.causal, ctx.window, *saved[6:])
        needs, d_sinks = list(ctx.needs_input_grad[:4]), None
        d_q, d_k, d_v, sums = _attention_backward(ctx.backend, grad, heads, reach, ctx.scoring, needs)
        if needs[3]:
            # A sink is a key whose value is zero.
            d_sinks = -((sinks[:, None] * launches.LOG2E - heads.lse).exp2() * sums[..., 1]).sum((0, 2))
        return d_q, d_k, d_v, d_sinks, None, None, None


@dispatch.ATTENTION.operator(launches.forward, taped=True)
def _attention_forward(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, reach: Reach, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    return library.allocate_heads(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@dispatch.ATTENTION.operator(launches.backward, taped=True)
def _attention_backward(
    backend: Backend, grad: Tensor, saved: Saved, reach: Reach, scoring: Scoring, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor]:
    """Allocate the gradients of q, k and v, and a last output with two sums for each query.

    The sums are the query's logsumexp and the mean gradient of its probabilities.
    """
    d_q, d_k, d_v = [library.allocate_heads(x) if need else None for x, need in zip(saved[:3], needs, strict=False)]
    return d_q, d_k, d_v, saved.lse.new_empty(*saved.lse.shape, 2)
