"""`linear_cross_entropy`: the head and its loss together, a chunk of logits at a time."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import head
from rooftile.ops.cross_entropy.chunks import Pass, scale_formed
from rooftile.ops.cross_entropy.objective import (
    CrossEntropyResult,
    Objective,
    Options,
    RowOutputs,
    Upstream,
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
    input, local, bias, shard = vocabulary.split_head(input, linear_weight, linear_bias, process_group, vocab_start)
    hidden, local, bias, settings = head.prepare(input, local, bias, max_workspace_bytes, accum_dtype, skip_ignored)
    target, normalizer = shard.locals(target=target, normalizer=normalizer)
    weight = shard.per_class("weight", weight, linear_weight.shape[0])
    options, extra = Options(ignore_index, label_smoothing, logit_scale, softcap), "predictions" if return_stats else ""
    objective = prepare(input, len(local), target, weight, options, reduction, z_loss, normalizer, extra, shard)
    return shard.results(objective.result(target.shape, *apply(hidden, local, bias, objective, settings)))


def apply(
    hidden: Tensor, linear_weight: Tensor, bias: Tensor | None, objective: Objective, settings: head.Settings
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The loss, its z term and the objective's extra."""
    if objective.options.group and settings.max_workspace_bytes is None:
        # All chunks but the last are computed twice, so they are as large as they ever get.
        settings = settings._replace(max_workspace_bytes=head.LARGEST_WORKSPACE)
    needs, backend = head.needed(hidden, linear_weight, bias), backends.select("linear_cross_entropy", hidden)
    loss, penalty, extra = _LinearCrossEntropy.apply(hidden, linear_weight, bias, objective, settings, needs, backend)
    return loss, penalty, extra


class _LinearCrossEntropy(torch.autograd.Function):
    """Forms the gradients in forward, while the logits are at hand, whenever backward need only scale them.

    Else it holds the last chunk's logits for backward, which computes only the others again.
    """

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
        ctx.objective, ctx.settings, ctx.needs, ctx.backend = objective, settings, needs, backend
        # The weight's gradient is a sum over tokens, which a per-token upstream cannot scale afterwards. In fp16 it
        # needs the loss scale too: with the divisor it underflows, and without it overflows.
        late = any(needs[1:]) and (objective.reduction == "none" or hidden.dtype == torch.float16)
        # In a compiled graph the entropy always gets an upstream.
        late = late or (objective.extra == "entropy" and torch.compiler.is_compiling())
        unit, formed, held = None, None, None
        if any(needs) and not late:
            unit = hidden.new_ones((), dtype=library.compute_dtype(hidden.dtype))
            if hidden.dtype == torch.float16 and objective.divisors is not None:
                # An upstream that cancels the divisor keeps the input's gradient from underflowing.
                unit = (unit * objective.divisors[0]).nan_to_num(posinf=1)
            rows, formed = _run(ctx, saved, objective.upstream(unit))
        elif any(needs) and library.may_hold_state(*saved):
            kept = (objective.labels != objective.options.ignore_index)[None]
            layer = head.Head(hidden, linear_weight, bias, kept, needs, settings, objective.reduction == "none")
            held = Pass(layer, *saved[3:], objective.options, objective.extra, _plain(objective), backend)
            held.forward(layer.spans)
            rows = held.results()
        else:
            rows, _ = _run(ctx, saved, None)
        ctx.unit, ctx.formed, ctx.held = unit, formed, held
        return objective.outputs(ctx, rows, *saved)

    @staticmethod
    @library.first_order
    def backward(
        ctx: Any, saved: tuple[Tensor, ...], grad: Tensor | None, _: Tensor | None, d_entropy: Tensor | None
    ) -> library.Gradients:
        objective, entropy = ctx.objective, saved[5]
        if grad is None and d_entropy is None:
            return (None,) * 7
        formed, held = ctx.formed, ctx.held
        if not torch.compiler.is_compiling():
            # Both are used up, so a repeated backward starts anew.
            ctx.formed = ctx.held = None
        if formed is not None and (entropy is None or d_entropy is None):
            factor = grad / ctx.unit
            if factor.dim():
                factor = factor.where(saved[3] != objective.options.ignore_index, 0)[:, None]
            gradients = scale_formed(formed, ctx.needs, factor, ctx.backend)
        elif held is not None:
            held.backward(held.layer.spans, objective.upstream(grad, d_entropy, entropy).map(held.layer.gather))
            gradients = held.layer.gradients()
        else:
            gradients = _run(ctx, saved[:5], objective.upstream(grad, d_entropy, entropy))[1]
        return *library.only_needed(gradients, ctx.needs), None, None, None, None


def _plain(objective: Objective) -> bool:
    """Decided by the call and not by the pass, so that forward, backward and no_grad agree on the logits' rounding."""
    return not objective.z_loss and not objective.extra and not objective.options.group


def _run(ctx: Any, saved: tuple[Any, ...], upstream: Upstream | None) -> tuple[RowOutputs, tuple[Tensor, ...]]:
    """One pass over the tokens: the rows' results and, given an upstream, the inputs' gradients."""
    objective, needs = ctx.objective, [need and upstream is not None for need in ctx.needs]
    outputs = _head_pass(
        *saved, *((None,) * 3 if upstream is None else upstream), needs, objective.extra, _plain(objective),
        ctx.backend, *ctx.settings, *objective.options,
    )  # fmt: skip
    return RowOutputs(*outputs[:3]), outputs[3:]


def _allocate(
    hidden: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    d_loss: Tensor | None,
    d_square: Tensor | None,
    d_entropy: Tensor | None,
    needs: list[bool],
    extra: str,
    *rest: Any,
) -> tuple[Tensor, ...]:
    rows = RowOutputs.allocate(hidden, labels.shape[0], extra, Options(*rest[-len(Options._fields) :]).group)
    return *rows, *head.allocate_gradients(hidden, linear_weight, needs)


@library.register("linear_cross_entropy", _allocate)
def _head_pass(
    hidden: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    d_loss: Tensor | None,
    d_square: Tensor | None,
    d_entropy: Tensor | None,
    needs: list[bool],
    extra: str,
    plain: bool,
    backend: str,
    max_workspace_bytes: int | None,
    accumulate_wide: bool,
    skip_ignored: bool,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    group: str,
    vocab_start: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    settings = head.Settings(max_workspace_bytes, accumulate_wide, skip_ignored)
    per_token = d_loss is not None and (d_loss.dim() > 0 or d_entropy is not None)
    layer = head.Head(hidden, linear_weight, bias, (labels != ignore_index)[None], needs, settings, per_token)
    options = Options(ignore_index, label_smoothing, logit_scale, softcap, group, vocab_start)
    chunks = Pass(layer, labels, weight, options, extra, plain, backend)
    upstream = None if d_loss is None else Upstream(d_loss, d_square, d_entropy).map(layer.gather)
    # Uneven shards are cut into different chunks, so the ranks meet only once, after the last.
    for spans in [layer.spans] if group and layer.spans else [[span] for span in layer.spans]:
        chunks.forward(spans)
        if upstream is not None:
            chunks.backward(spans, upstream.map(itemgetter(slice(spans[0].start, spans[-1].stop))))
    return *chunks.results(), *layer.gradients()
