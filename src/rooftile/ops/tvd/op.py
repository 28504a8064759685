"""`tvd`. Its gradient needs only the sign of p - q, so forward saves that, at two bits an element."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.tvd import launches
from rooftile.ops.tvd import torch as in_pytorch
from rooftile.ops.tvd.plans import PACK
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def tvd(
    p: Tensor, q: Tensor, labels: Tensor | None = None, *, reduction: str = "batchmean", ignore_index: int = -100
) -> Tensor:
    """Return the total variation distance, `|p - q| / 2`, between probabilities over the last dimension, in fp32.

    Args:
        labels: One for each row. Rows labelled `ignore_index` have zero loss and gradient, whatever they hold.
        reduction: "none" is elementwise. "batchmean" divides the "sum" by the count of non-ignored rows, and "mean" by
            the count of their elements.
    """
    checks.tensor("p", p, min_dims=1)
    checks.tensor("q", q, shape=p.shape, device=p.device)
    if labels is not None:
        checks.tensor("labels", labels, checks.INTEGERS, shape=p.shape[:-1], device=p.device)
    checks.one_of("reduction", reduction, ("batchmean", "sum", "mean", "none"))
    checks.integer("ignore_index", ignore_index)
    backend = dispatch.select("tvd", p, q)
    kept = None if labels is None else (labels.long() != ignore_index).reshape(-1)
    save = torch.is_grad_enabled() and (p.requires_grad or q.requires_grad)
    loss: Tensor = _TVD.apply(p, q, kept, reduction == "none", save, backend)
    if reduction in ("none", "sum"):
        return loss
    per_row = max(1, p.shape[-1]) if reduction == "mean" else 1
    return loss / (per_row * (max(1, p.shape[:-1].numel()) if kept is None else kept.sum().clamp_min(1)))


class _TVD(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, p: Tensor, q: Tensor, kept: Tensor | None, each: bool, save: bool, backend: Backend
    ) -> Tensor:
        # If no row is ignored, contiguous inputs are read as one long row, which gets wide loads at any width.
        flat = kept is None and p.is_contiguous() and q.is_contiguous()
        lines = [1, p.numel()] if flat else [p.shape[:-1].numel(), p.shape[-1]]
        loss, signs = _tvd_forward(backend, p, q, kept, lines, each, save)
        ctx.save_for_backward(signs)
        ctx.backend, ctx.options = backend, (lines, list(p.shape), (p.dtype, q.dtype))
        return loss

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (lines, shape, dtypes), needs = ctx.options, list(ctx.needs_input_grad[:2])
        return *_tvd_backward(ctx.backend, saved[0], grad, lines, shape, dtypes, needs), None, None, None, None


@dispatch.TVD.operator(launches.forward, in_pytorch.forward)
def _tvd_forward(
    backend: Backend, p: Tensor, q: Tensor, kept: Tensor | None, lines: list[int], each: bool, save: bool
) -> tuple[Tensor, Tensor | None]:
    signs = p.new_empty((lines[0], (lines[1] + PACK - 1) // PACK), dtype=torch.int16) if save else None
    dtype = library.compute_dtype(torch.promote_types(p.dtype, q.dtype))
    return p.new_empty(p.shape if each else (), dtype=dtype), signs


@dispatch.TVD.operator(launches.backward, in_pytorch.backward)
def _tvd_backward(
    backend: Backend,
    signs: Tensor,
    grad: Tensor,
    lines: list[int],
    shape: list[int],
    dtypes: tuple[torch.dtype, torch.dtype],
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    d_p = grad.new_empty(shape, dtype=dtypes[0]) if needs[0] else None
    return d_p, grad.new_empty(shape, dtype=dtypes[1]) if needs[1] else None
