"""`linear_cross_entropy`: the head and its loss together, a chunk of logits at a time."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import head
from rooftile.ops.cross_entropy.objective import (
    CrossEntropyResult,
    Objective,
    Options,
    RowOutputs,
    Upstream,
    check_labels,
    prepare,
)
from rooftile.runtime import backends, library

backends.declare("linear_cross_entropy")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool = True,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    return_stats: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> Tensor | CrossEntropyResult:
    """`cross_entropy(input @ linear_weight.T + linear_bias, target)`, without holding all the logits.

    Args:
        input: Hidden states (..., hidden).
        linear_weight: The head (classes, hidden).
        target: Labels (...), of any integer dtype.
        linear_bias: The head's bias (classes,).
        max_workspace_bytes: Bounds the logits held at once. One token's are always held.
        accum_dtype: `torch.float32` sums a 16-bit weight's gradient in fp32, however few the chunks.
        skip_ignored: Keeps ignored tokens out of the matmuls, at the price of one wait for the device.

    The other arguments are `cross_entropy`'s.
    """
    hidden, linear_weight, linear_bias, settings = head.prepare(
        input, linear_weight, linear_bias, max_workspace_bytes, accum_dtype, skip_ignored
    )
    backend = backends.select(hidden)
    options = Options(ignore_index, label_smoothing, logit_scale, softcap)
    sharded = process_group is not None or vocab_start is not None
    objective = prepare(
        input, len(linear_weight), target, weight, options, reduction, z_loss, normalizer, return_stats, sharded
    )
    needs = [
        torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, linear_weight, linear_bias)
    ]
    outputs = _LinearCrossEntropy.apply(hidden, linear_weight, linear_bias, objective, settings, needs, backend)
    return objective.result(target.shape, *outputs)


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in forward, while the logits are at hand, whenever backward need only scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        objective: Objective,
        settings: head.Settings,
        needs: list[bool],
        backend: str,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        saved = hidden, linear_weight, bias, objective.labels, objective.weight
        ctx.save_for_backward(*saved)
        ctx.objective, ctx.settings, ctx.needs, ctx.backend = objective, settings, needs, backend
        # The weight's gradient is a sum over tokens, which a per-token upstream cannot scale afterwards. In fp16 it
        # needs the loss scale too: with the divisor it underflows, and without it overflows.
        early = any(needs) and not (any(needs[1:]) and (objective.reduction == "none" or hidden.dtype == torch.float16))
        unit = None
        if early:
            unit = hidden.new_ones((), dtype=library.compute_dtype(hidden.dtype))
            if hidden.dtype == torch.float16 and objective.divisors is not None:
                # An upstream that cancels the divisor keeps the input's gradient from underflowing.
                unit = (unit * objective.divisors[0]).nan_to_num(posinf=1)
        rows, gradients = _run(ctx, saved, unit)
        ctx.unit, ctx.formed = unit, gradients if early else None
        return *objective.reduce(rows), rows.predictions

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor, *_: Tensor) -> library.Gradients:
        gradients = _run(ctx, saved, grad)[1] if ctx.formed is None else _scale_formed(ctx, saved[3], grad)
        return *library.only_needed(gradients, ctx.needs), None, None, None, None


def _run(ctx: Any, saved: tuple[Any, ...], grad: Tensor | None) -> tuple[RowOutputs, tuple[Tensor, ...]]:
    """One pass over the tokens: the rows' results and, given the loss's gradient, the inputs' gradients."""
    objective = ctx.objective
    upstream = (None, None) if grad is None else objective.upstream(grad)
    needs = [need and grad is not None for need in ctx.needs]
    # Decided by the call and not by this pass, so that forward, backward and no_grad agree on the logits' rounding.
    plain = not objective.z_loss and not objective.predict
    outputs = _head_pass(
        *saved, *upstream, needs, objective.predict, plain, ctx.backend, *ctx.settings, *objective.options
    )
    return RowOutputs(*outputs[:3]), outputs[3:]


def _scale_formed(ctx: Any, labels: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    gradients: tuple[Tensor, ...] = ctx.formed
    factor = grad / ctx.unit
    if factor.dim():
        factor = factor.where(labels != ctx.objective.options.ignore_index, 0)[:, None]
    if torch.compiler.is_compiling():
        return tuple(
            (g.to(factor.dtype) * factor).to(g.dtype) if need else g
            for g, need in zip(gradients, ctx.needs, strict=True)
        )
    # They are scaled in place and handed over, so a repeated backward computes them anew.
    ctx.formed = None
    if factor.dim():
        gradients[0].mul_(factor)
    else:
        for gradient in gradients:
            backends.load(__package__, ctx.backend).scale(gradient, factor)
    return gradients


def _allocate(
    hidden: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    d_loss: Tensor | None,
    d_square: Tensor | None,
    needs: list[bool],
    predict: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    return *RowOutputs.allocate(hidden, labels.shape[0], predict), *head.allocate_gradients(
        hidden, linear_weight, needs
    )


@library.register("linear_cross_entropy", _allocate)
def _head_pass(
    hidden: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    d_loss: Tensor | None,
    d_square: Tensor | None,
    needs: list[bool],
    predict: bool,
    plain: bool,
    backend: str,
    max_workspace_bytes: int | None,
    accumulate_wide: bool,
    skip_ignored: bool,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    kernels, options = backends.load(__package__, backend), Options(ignore_index, label_smoothing, logit_scale, softcap)
    check_labels(labels, len(linear_weight), ignore_index, kernels.asserts(hidden.device))
    settings = head.Settings(max_workspace_bytes, accumulate_wide, skip_ignored)
    per_token = d_loss is not None and d_loss.dim() > 0
    layer = head.Head(hidden, linear_weight, bias, labels != ignore_index, needs, settings, per_token)
    project = kernels.fused_head(hidden, linear_weight, options) if plain and bias is None else None
    labels, rows = layer.gather(labels), RowOutputs.allocate(hidden, layer.tokens, predict)
    upstream = [d if d is None else layer.gather(d) for d in (d_loss, d_square)]

    def visit(span: slice, x: Tensor) -> None:
        out = RowOutputs(*(t[span] for t in rows))
        d = Upstream(*(t[span] if t is not None and t.dim() else t for t in upstream))  # type: ignore[arg-type]
        if project is None:
            logits = layer.logits(x)
            kernels.forward(logits, labels[span], weight, options, out)
            if any(needs):
                kernels.backward(logits, labels[span], weight, options, out.stats, d, logits)
                layer.accumulate(span, x, logits)
        else:
            grad = layer.workspace(x) if any(needs) else None
            factors = project(x, linear_weight, labels[span], weight, options, out, d.loss, grad)
            if grad is not None:
                layer.accumulate(span, x, grad, factors)

    for chunk in layer.chunks():
        visit(*chunk)
    predictions = layer.scatter(rows.predictions, -1) if predict else rows.predictions
    return layer.scatter(rows.losses, 0), layer.scatter(rows.stats, 0), predictions, *layer.gradients()
