"""`tvd`. Its gradient needs only the sign of p - q, so forward saves that, at two bits an element."""

from typing import Any

import torch
from torch import Tensor

from rooftile.runtime import backends, checks, library

backends.declare("tvd")

#: Signs in one int16. A sign's low bit is clear at a tie or in an ignored row, and else its high bit is p < q.
PACK = 8


def tvd(
    p: Tensor, q: Tensor, labels: Tensor | None = None, *, reduction: str = "batchmean", ignore_index: int = -100
) -> Tensor:
    """Total variation distance, `|p - q| / 2`, between probabilities over the last dimension, in fp32.

    Args:
        labels: One for each row. Rows labelled `ignore_index` have zero loss and gradient, whatever they hold.
        reduction: "none" is elementwise. "batchmean" divides the "sum" by the kept rows, and "mean" by their elements.
    """
    checks.tensor("p", p, min_dims=1)
    checks.tensor("q", q, shape=p.shape, device=p.device)
    if labels is not None:
        checks.tensor("labels", labels, checks.INTEGERS, shape=p.shape[:-1], device=p.device)
    checks.one_of("reduction", reduction, ("batchmean", "sum", "mean", "none"))
    checks.integer("ignore_index", ignore_index)
    backend = backends.select("tvd", p, q)
    kept = None if labels is None else (labels.long() != ignore_index).reshape(-1)
    save = torch.is_grad_enabled() and (p.requires_grad or q.requires_grad)
    loss: Tensor = _TVD.apply(p, q, kept, reduction == "none", save, backend)
    if reduction in ("none", "sum"):
        return loss
    per_row = max(1, p.shape[-1]) if reduction == "mean" else 1
    return loss / (per_row * (max(1, p.shape[:-1].numel()) if kept is None else kept.sum().clamp_min(1)))


class _TVD(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Tensor, q: Tensor, kept: Tensor | None, each: bool, save: bool, backend: str) -> Tensor:
        # Where rows play no part, one long row gives any width wide loads.
        flat = kept is None and p.is_contiguous() and q.is_contiguous()
        lines = [1, p.numel()] if flat else [p.shape[:-1].numel(), p.shape[-1]]
        loss, signs = _tvd_forward(backend, p, q, kept, lines, each, save)
        ctx.save_for_backward(signs)
        ctx.backend, ctx.options = backend, (lines, p.shape, p.dtype, q.dtype)
        return loss

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        needs = list(ctx.needs_input_grad[:2])
        gradients = _tvd_backward(ctx.backend, *saved, grad, *ctx.options, needs)
        return *library.only_needed(gradients, needs), None, None, None, None


@library.kernel(__package__)
def _tvd_forward(
    backend: str, p: Tensor, q: Tensor, kept: Tensor | None, lines: list[int], each: bool, save: bool
) -> tuple[Tensor, Tensor]:
    signs = p.new_empty((lines[0], (lines[1] + PACK - 1) // PACK) if save else 0, dtype=torch.int16)
    dtype = library.compute_dtype(torch.promote_types(p.dtype, q.dtype))
    return p.new_empty(p.shape if each else (), dtype=dtype), signs


@library.kernel(__package__)
def _tvd_backward(
    backend: str,
    signs: Tensor,
    grad: Tensor,
    lines: list[int],
    shape: list[int],
    p_dtype: torch.dtype,
    q_dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    d_p = grad.new_empty(shape if needs[0] else 0, dtype=p_dtype)
    return d_p, grad.new_empty(shape if needs[1] else 0, dtype=q_dtype)
