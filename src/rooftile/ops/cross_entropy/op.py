"""`cross_entropy`: one pass over the logits in forward, and the gradient rebuilt from row statistics in backward."""

from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import consuming, sharded
from rooftile.ops.cross_entropy.arguments import CrossEntropyResult, checked_reduction, checked_targets, result
from rooftile.ops.cross_entropy.loss import CrossEntropy, write_gradient
from rooftile.ops.cross_entropy.rows import Extras, LossOptions, LossRows, LossTargets, Slopes, allocate_rows
from rooftile.ops.cross_entropy.scoring import score
from rooftile.ops.head.protocol import Upstream
from rooftile.runtime import checks, library, operators
from rooftile.runtime.backends import Backend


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
    consume_input: bool = False,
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
        consume_input: Lets forward overwrite the logits, which saves a pass. They must not be read after the call.
        return_stats: Returns a `CrossEntropyResult` in place of the loss alone.
        process_group: Its ranks each hold some of the classes, with their weights. Labels index all the classes.
        vocab_start: This rank's first class. By default, its rank times its count of classes.
    """
    logits, shard = vocabulary.split("input", input, -1, process_group, vocab_start)
    checks.tensor("input", logits, min_dims=1)
    target, normalizer = shard.locals(target=target, normalizer=normalizer)
    weight = shard.per_class("weight", weight, input.shape[-1])
    options = LossOptions(ignore_index, label_smoothing, logit_scale, softcap)
    targets = checked_targets(logits, logits.shape[-1], target, weight, options, shard)
    reduced = checked_reduction(logits, targets, reduction, z_loss, normalizer)
    loss = CrossEntropy(dispatch.select("cross_entropy", logits), targets, Extras(False, bool(return_stats)), reduced)
    return shard.results(result(loss, target.shape, apply(loss, logits, overwrite_input, shard, consume_input)))


def apply(
    loss: CrossEntropy, logits: Tensor, overwrite_input: bool, shard: vocabulary.Shard, consume_input: bool = False
) -> Any:
    """Return `loss.outputs`, differentiable with respect to the logits."""
    if (overwrite_input or consume_input) and not logits.is_contiguous():
        name = "consume_input" if consume_input else "overwrite_input"
        raise ValueError(f"{name} needs dense (contiguous) logits, got strides {logits.stride()}")
    # A DTensor's version counter misses a write to its local tensor.
    overwrite = (overwrite_input or consume_input) and shard.mesh is None and library.may_overwrite_saved()
    if overwrite and consume_input and consuming.serves(loss, logits):
        return consuming.Consuming.apply(logits, loss)
    return _CrossEntropy.apply(logits, loss, overwrite)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: CrossEntropy, overwrite: bool) -> tuple[Tensor | None, ...]:
        rows = rows_of(loss.backend, logits, loss.targets, loss.extras)
        entropies = rows.entropies if loss.differentiable_entropy else None
        ctx.save_for_backward(logits, loss.targets.labels, loss.targets.weight, rows.stats, entropies)
        ctx.loss, ctx.overwrite = loss, overwrite
        return library.differentiable_first(ctx, 1 + loss.differentiable_entropy, loss.outputs(rows))

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], *grads: Tensor | None) -> library.Gradients:
        loss, (logits, labels, weight, stats, entropies), (d_loss, d_entropy) = ctx.loss, saved, grads[:2]
        if d_loss is None:
            if d_entropy is None:
                return None, None, None
            d_loss = d_entropy.new_zeros(())
        targets = LossTargets(labels, weight, loss.targets.options)
        slopes = loss.slopes(Upstream(d_loss, d_entropy), entropies)
        if not ctx.overwrite or torch.compiler.is_compiling():
            return _backward(loss.backend, logits, targets, stats, slopes), None, None
        # Bypass the operator, because autograd and the compilers both miss a write to a saved tensor inside one.
        gradient = logits.detach()
        write_gradient(loss.backend, gradient, logits, targets, stats, slopes)
        torch.autograd.graph.increment_version(logits)
        return gradient, None, None


def _allocate_rows(backend: Backend, logits: Tensor, targets: LossTargets, extras: Extras) -> LossRows:
    return allocate_rows(logits, targets.labels.shape[0], extras, bool(targets.options.group))


@operators.define("cross_entropy", _allocate_rows)
def rows_of(backend: Backend, logits: Tensor, targets: LossTargets, extras: Extras) -> LossRows:
    if not targets.options.group:
        return score(backend, logits, targets, extras)
    return sharded.merge(sharded.summarize(backend, logits, targets, extras), targets, extras, logits.shape[-1])


@operators.define("cross_entropy_backward", lambda backend, logits, *_: logits.new_empty(logits.shape))
def _backward(backend: Backend, logits: Tensor, targets: LossTargets, stats: Tensor, slopes: Slopes) -> Tensor:
    gradient = logits.new_empty(logits.shape)
    write_gradient(backend, gradient, logits, targets, stats, slopes)
    return gradient
