"""`rope`. Its backward is the same kernel, with each pair's matrix transposed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.rope import launches, reference
from rooftile.ops.rope.launches import RopeTables
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, half_tables: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotary position embedding, `x * cos + rotate(x) * sin`, where `rotate` turns each pair (a, b) into (-b, a).

    The default is Hugging Face's rotate-half form. The results keep q's and k's dtypes.

    Args:
        q, k: (batch, heads, length, channels), with any count of heads each.
        cos, sin: (length, R) or (1 or batch, length, R), R even. Channels past R pass through. Tables that need a
            gradient get one, and the op then runs in plain PyTorch.
        interleaved: The pairs are channels (2i, 2i + 1), and not (i, i + R / 2).
        half_tables: The tables have R / 2 columns, one for each pair.
    """
    if isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.dim() == sin.dim() == 2:
        cos, sin = cos[None], sin[None]
    if dtensor.among(q, k, cos, sin):
        function = partial(rope, interleaved=interleaved, half_tables=half_tables)
        along = 0 if isinstance(cos, Tensor) and cos.shape[:1] != (1,) else None, 2, None
        return dtensor.map_rows(function, {"q": q, "k": k}, {"cos": (cos, along), "sin": (sin, along)}, free=1)
    for name, x, dims in ("q", q, 4), ("k", k, 4), ("cos", cos, 3):
        checks.tensor(name, x)
        if x.dim() != dims:
            raise ValueError(f"{name} must have {dims} dimensions, got shape {tuple(x.shape)}")
    batch, _, length, channels = q.shape
    checks.tensor("k", k, shape=(batch, k.shape[1], length, channels), device=q.device)
    checks.tensor("cos", cos, shape=(1 if cos.shape[0] == 1 else batch, length, cos.shape[2]), device=q.device)
    checks.tensor("sin", sin, shape=cos.shape, device=q.device)
    if half_tables and 2 * cos.shape[2] > channels:
        raise ValueError(f"cos must have a last size of at most half of q's {channels}, got {cos.shape[2]}")
    if not half_tables and (cos.shape[2] % 2 or cos.shape[2] > channels):
        raise ValueError(f"cos must have an even last size of at most q's {channels}, got {cos.shape[2]}")
    backend = dispatch.select("rope", q, k, cos, sin)
    if backend == "torch" or cos.requires_grad or sin.requires_grad:
        return reference.rope(q, k, cos, sin, interleaved=interleaved, half_tables=half_tables)
    new_q, new_k = _RoPE.apply(q, k, RopeTables(cos, sin, bool(interleaved), bool(half_tables)), backend)
    return new_q if q.requires_grad else new_q.detach(), new_k if k.requires_grad else new_k.detach()


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, rotation: RopeTables, backend: Backend) -> library.Gradients:
        ctx.save_for_backward(rotation.cos, rotation.sin)
        ctx.backend, ctx.interleaved, ctx.half_tables = backend, rotation.interleaved, rotation.half_tables
        return _rope(backend, q, k, rotation, [True, True])

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], d_q: Tensor, d_k: Tensor) -> library.Gradients:
        back = RopeTables(saved[0], saved[1], ctx.interleaved, ctx.half_tables, transposed=True)
        return *_rope(ctx.backend, d_q, d_k, back, list(ctx.needs_input_grad[:2])), None, None


@dispatch.ROPE.operator(launches.rope, taped=True)
def _rope(
    backend: Backend, q: Tensor, k: Tensor, rotation: RopeTables, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return library.allocate_heads(q) if needs[0] else None, library.allocate_heads(k) if needs[1] else None
