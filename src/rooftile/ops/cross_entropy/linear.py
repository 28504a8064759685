"""`linear_cross_entropy`: the head and its loss together, a chunk of logits at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import op
from rooftile.ops.cross_entropy.arguments import CrossEntropyResult, checked_reduction, checked_targets, result
from rooftile.ops.cross_entropy.loss import CrossEntropy
from rooftile.ops.cross_entropy.rows import Extras, LossOptions
from rooftile.ops.fp8.scaling import Fp8Recipe, checked
from rooftile.ops.head import autograd as head
from rooftile.ops.head.census import Census
from rooftile.ops.head.layer import checked_layer, checked_settings, with_adapter
from rooftile.ops.head.projection import is_quicker_whole


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    lora: tuple[Any, ...] | None = None,
    max_workspace_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool | Census = True,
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
    recipe: Fp8Recipe | str | None = None,
) -> Tensor | CrossEntropyResult:
    """`cross_entropy(input @ linear_weight.T + linear_bias, target)`, without holding all the logits.

    Args:
        input: Hidden states (..., hidden).
        linear_weight: The head (classes, hidden).
        target: Labels (...), of any integer dtype.
        linear_bias: The head's bias (classes,).
        lora: An adapter on the head, as `lora_linear`'s (a, b, scale) or (a, b, scale, dropout).
        max_workspace_bytes: Bounds the logits held at once. One token's are always held.
        accum_dtype: `torch.float32` sums a 16-bit weight's gradient in fp32, however few the chunks.
        skip_ignored: Keeps ignored tokens out of the matmuls, at the price of one wait for the device.
        recipe: Runs the three matmuls in FP8, as in `fp8_linear`.

    The other arguments are `cross_entropy`'s.
    """
    input, local, bias, shard = vocabulary.split_head(input, linear_weight, linear_bias, process_group, vocab_start)
    layer = with_adapter(checked_layer(input, local, bias), lora, shard)
    backend = dispatch.select("linear_cross_entropy", layer.input)
    settings = checked_settings(layer, backend, max_workspace_bytes, accum_dtype, bool(skip_ignored))
    if recipe is not None:
        in_fp8 = checked("recipe", recipe)
        settings = settings._replace(fp8_scaling=in_fp8.scaling, fp8_weight_gradient=in_fp8.weight_gradient)
    if isinstance(skip_ignored, Census):
        # A patched model has counted these very labels.
        settings = settings._replace(kept=skip_ignored.count())
    target, normalizer = shard.locals(target=target, normalizer=normalizer)
    weight = shard.per_class("weight", weight, linear_weight.shape[0])
    options = LossOptions(ignore_index, label_smoothing, logit_scale, softcap)
    targets = checked_targets(input, len(local), target, weight, options, shard)
    reduced = checked_reduction(input, targets, reduction, z_loss, normalizer)
    # The call decides, so that forward, backward and no_grad agree on the logits' rounding.
    unrounded = not (reduced.z_loss or label_smoothing or return_stats or shard.group)
    loss = CrossEntropy(backend, targets, Extras(False, bool(return_stats)), reduced, False, unrounded)
    if not shard.group and is_quicker_whole(layer, settings):
        # Zero times NaN is NaN, so an ignored row must not reach the matmuls as it is.
        rows = layer.input.where((targets.labels != ignore_index)[:, None], 0)
        outputs = op.apply(loss, F.linear(rows, layer.weight, layer.bias), False, shard)
    else:
        outputs = head.apply(loss, layer, settings)
    return shard.results(result(loss, target.shape, outputs))
