"""`rope`. Its backward is the same rotation, the other way."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.rope import launches, reference
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Hugging Face's rotate-half position embedding. The results keep q's and k's dtypes.

    Args:
        q, k: (batch, heads, length, channels), with any count of heads each.
        cos, sin: (length, R) or (1 or batch, length, R), R even. Channels past R pass through. The tables' two halves
            are equal, so only the first is read. They get no gradient.
    """
    if isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.dim() == sin.dim() == 2:
        cos, sin = cos[None], sin[None]
    if dtensor.among(q, k, cos, sin):
        along = 0 if isinstance(cos, Tensor) and cos.shape[:1] != (1,) else None, 2, None
        return dtensor.map_rows(rope, {"q": q, "k": k}, {"cos": (cos, along), "sin": (sin, along)}, free=1)
    for name, x, dims in ("q", q, 4), ("k", k, 4), ("cos", cos, 3):
        checks.tensor(name, x)
        if x.dim() != dims:
            raise ValueError(f"{name} must have {dims} dimensions, got shape {tuple(x.shape)}")
    batch, _, length, channels = q.shape
    checks.tensor("k", k, shape=(batch, k.shape[1], length, channels), device=q.device)
    checks.tensor("cos", cos, shape=(1 if cos.shape[0] == 1 else batch, length, cos.shape[2]), device=q.device)
    checks.tensor("sin", sin, shape=cos.shape, device=q.device)
    if cos.shape[2] % 2 or cos.shape[2] > channels:
        raise ValueError(f"cos must have an even last size of at most q's {channels}, got {cos.shape[2]}")
    backend = dispatch.select("rope", q, k, cos, sin)
    if backend == "torch":
        return reference.rope(q, k, cos, sin)
    new_q, new_k = _RoPE.apply(q, k, cos.detach(), sin.detach(), backend)
    return new_q if q.requires_grad else new_q.detach(), new_k if k.requires_grad else new_k.detach()


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> library.Gradients:
        ctx.save_for_backward(cos, sin)
        ctx.backend = backend
        return _rope(backend, q, k, cos, sin, False, [True, True])

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], d_q: Tensor, d_k: Tensor) -> library.Gradients:
        cos, sin = saved
        return *_rope(ctx.backend, d_q, d_k, cos, sin, True, list(ctx.needs_input_grad[:2])), None, None, None


@dispatch.ROPE.operator(launches.rope)
def _rope(
    backend: Backend, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return library.allocate_heads(q) if needs[0] else None, library.allocate_heads(k) if needs[1] else None
