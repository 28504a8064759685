"""The logits' gradient, written straight to FP8 in the layouts that an FP8 head's backward matmuls read.

A row's gradient is a factor times (softmax - one hot), and its largest entry is the label's. The labels' logits
therefore set the scale, and no pass has to find the amax.
"""

from importlib import import_module

import torch
from torch import Tensor

from rooftile.matmul.recipe import Operand
from rooftile.ops import dispatch
from rooftile.ops.cross_entropy.picks import transformed
from rooftile.ops.cross_entropy.rows import LossTargets, Slopes
from rooftile.ops.fp8 import launches, plans
from rooftile.ops.fp8.op import allocate_quantized
from rooftile.ops.head.fp8 import GradientCaster
from rooftile.ops.head.projection import Chunk, HeadProjection
from rooftile.runtime import layout, tiling


def serves(projection: HeadProjection, targets: LossTargets, slopes: Slopes) -> bool:
    plain = not (targets.options.label_smoothing or targets.options.group)
    return plain and slopes.square is None and slopes.entropy is None and projection.takes_cast_gradient()


def caster(chunk: Chunk, targets: LossTargets, stats: Tensor, slopes: Slopes) -> GradientCaster:
    logits, (labels, weight, options) = chunk.logits, targets
    launcher = dispatch.FP8.launcher("triton", logits.device)
    kernels = import_module("rooftile.ops.cross_entropy.triton_fp8")
    columns, factors = labels.clamp(0, logits.shape[1] - 1).long(), slopes.loss * options.logit_scale
    if weight is not None:
        factors = factors * weight[columns]
    factors = torch.where(labels != options.ignore_index, factors.float(), 0)
    logit_scale = None if options.logit_scale == 1 else options.logit_scale
    scoring = labels, stats, factors, logit_scale, options.softcap
    chosen, _ = transformed(logits.gather(1, columns[:, None])[:, 0], options.logit_scale, options.softcap)
    # Where the label's probability rounds to 1, the other entries are still smaller than fp32's precision.
    missed = -torch.expm1(chosen - stats[:, 0] - stats[:, 1]).nan_to_num(0, 0, 0)
    largest, scale = factors.abs() * missed.clamp(2.0**-22, 1), launcher.scratch((2,))

    def cast_classes(classes: slice, cast: launches.Cast, needs: list[bool]) -> tuple[Operand, Operand]:
        part = logits[:, classes]
        out = allocate_quantized(part, cast, needs)
        launches.find_scale(launcher, out, scale, largest, cast)
        padded = [tiling.round_up(size, cast.multiple) for size in part.shape]
        plan = plans.transposing(launcher.profile, launcher.tiles.transposing, *padded)
        args = part, part.stride(0), *part.shape, classes.start, *scoring, scale, out.data, out.transposed, *padded
        rounding = launches.clamp_for(launcher, cast), not launcher.profile.rounds_fp8
        launcher.launch(kernels._cast_gradient, plan, *args, *rounding, layout.vector(part.shape[1], part.stride(0)))
        return Operand(out.data, out.scale_inv), Operand(out.transposed, out.scale_inv)

    return cast_classes
