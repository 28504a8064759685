"""`cross_entropy`: one pass over the logits in forward, and the gradient rebuilt from row statistics in backward."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops.cross_entropy import sharded
from rooftile.ops.cross_entropy.objective import (
    CrossEntropyResult,
    Objective,
    Options,
    RowOutputs,
    Upstream,
    check_labels,
    prepare,
)
from rooftile.runtime import backends, checks, library

backends.declare("cross_entropy")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    overwrite_input: bool = False,
    return_stats: bool = False,
    process_group: Any = None,
    vocab_start: int | None = None,
) -> Tensor | CrossEntropyResult:
    """Cross entropy of logits whose last dimension is the classes, in fp32.

    Args:
        input: Logits (..., classes), with any strides.
        target: Labels (...), of any integer dtype.
        weight: A weight for each class. It gets no gradient.
        ignore_index: The label of rows that have zero loss and gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no rows is 0.
        label_smoothing: As in `F.cross_entropy`.
        logit_scale: Multiplies the logits.
        softcap: Squashes the scaled logits z to `softcap * tanh(z / softcap)`.
        z_loss: Adds this times each row's squared logsumexp.
        normalizer: Replaces the mean's divisor, as Hugging Face's `num_items_in_batch` does.
        overwrite_input: Lets backward write the gradient over the logits, which must be contiguous.
        return_stats: Returns a `CrossEntropyResult` in place of the loss alone.
        process_group: Its ranks each hold some of the classes, and of their weights. Labels count all of them.
        vocab_start: This rank's first class. By default, its rank times its count of classes.
    """
    logits, shard = vocabulary.split("input", input, -1, process_group, vocab_start)
    checks.tensor("input", logits, min_dims=1)
    target, normalizer = shard.locals(target=target, normalizer=normalizer)
    weight = shard.per_class("weight", weight, input.shape[-1])
    options, extra = Options(ignore_index, label_smoothing, logit_scale, softcap), "predictions" if return_stats else ""
    objective = prepare(logits, logits.shape[-1], target, weight, options, reduction, z_loss, normalizer, extra, shard)
    return shard.results(objective.result(target.shape, *apply(logits, objective, overwrite_input, shard)))


def apply(
    logits: Tensor, objective: Objective, overwrite_input: bool, shard: vocabulary.Shard
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The loss, its z term and the objective's extra."""
    if overwrite_input and not logits.is_contiguous():
        raise ValueError(f"overwrite_input needs dense (contiguous) logits, got strides {logits.stride()}")
    # A DTensor's version counter misses a write to its local tensor.
    overwrite = overwrite_input and shard.mesh is None and library.may_overwrite_saved()
    loss, penalty, extra = _CrossEntropy.apply(logits, objective, overwrite, backends.select("cross_entropy", logits))
    return loss, penalty, extra


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, objective: Objective, overwrite: bool, backend: str
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        labels, weight = objective.labels, objective.weight
        rows = RowOutputs(*_forward(input, labels, weight, objective.extra, backend, *objective.options))
        ctx.objective, ctx.overwrite, ctx.backend = objective, overwrite, backend
        return objective.outputs(ctx, rows, input, labels, weight, rows.stats)

    @staticmethod
    @library.first_order
    def backward(
        ctx: Any, saved: tuple[Tensor, ...], grad: Tensor | None, _: Tensor | None, d_entropy: Tensor | None
    ) -> library.Gradients:
        input, labels, weight, stats, entropy = saved
        if grad is None and d_entropy is None:
            return None, None, None, None
        options, upstream = ctx.objective.options, ctx.objective.upstream(grad, d_entropy, entropy)
        if not ctx.overwrite or torch.compiler.is_compiling():
            return _backward(input, labels, weight, stats, *upstream, ctx.backend, *options), None, None, None
        # Outside the registered op: autograd and the compilers both miss a write to a saved tensor made inside one.
        result = input.detach()
        sharded.load(ctx.backend, options, input.shape[-1]).backward(
            input, labels, weight, options, stats, upstream, result
        )
        torch.autograd.graph.increment_version(input)
        return result, None, None, None


def _allocate_rows(
    input: Tensor, labels: Tensor, weight: Tensor | None, extra: str, backend: str, *options: Any
) -> RowOutputs:
    return RowOutputs.allocate(input, labels.shape[0], extra, Options(*options).group)


def _allocate_gradient(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


@library.replayable("cross_entropy", _allocate_rows)
def _forward(
    input: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    extra: str,
    backend: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    group: str,
    vocab_start: int,
) -> tuple[Tensor, Tensor, Tensor]:
    options = Options(ignore_index, label_smoothing, logit_scale, softcap, group, vocab_start)
    kernels = sharded.load(backend, options, input.shape[-1], extra)
    rows = RowOutputs.allocate(input, labels.shape[0], extra, group)
    if not group:
        check_labels(labels, input.shape[-1], ignore_index, kernels.asserts(input.device))
    kernels.forward(input, labels, weight, options, rows)
    return rows


@library.replayable("cross_entropy_backward", _allocate_gradient)
def _backward(
    input: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    d_loss: Tensor,
    d_square: Tensor | None,
    d_entropy: Tensor | None,
    backend: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    group: str,
    vocab_start: int,
) -> Tensor:
    options = Options(ignore_index, label_smoothing, logit_scale, softcap, group, vocab_start)
    upstream, grad = Upstream(d_loss, d_square, d_entropy), _allocate_gradient(input)
    sharded.load(backend, options, input.shape[-1]).backward(input, labels, weight, options, stats, upstream, grad)
    return grad
