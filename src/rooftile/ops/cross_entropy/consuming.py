"""A reduced loss whose forward writes the gradient over the logits, for an incoming gradient of 1.

Each row then crosses the memory bus twice, and not three times. Backward rescales if the incoming gradient is not 1.
That rounds a second time, so the label's entry, which outweighs the rest of its row, is also saved in fp32.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import launches, plans
from rooftile.ops.cross_entropy.loss import CrossEntropy
from rooftile.ops.cross_entropy.rows import LossRows, LossTargets, Slopes, allocate_rows, check_labels
from rooftile.ops.head.autograd import scale_in_place
from rooftile.ops.head.protocol import Upstream
from rooftile.runtime import layout, library, operators, teams
from rooftile.runtime.launch import Launcher


def serves(loss: CrossEntropy, logits: Tensor) -> bool:
    # In fp16 the gradient would underflow, since the loss scale comes only in backward.
    if loss.backend == "torch" or logits.dtype == torch.float16 or not library.needs_gradients(logits)[0]:
        return False
    whole = loss.reduction.kind != "none" and not loss.targets.options.group
    return whole and operators.may_skip_dispatcher((logits, loss))


class Consuming(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: CrossEntropy) -> tuple[Tensor | None, ...]:
        labels = loss.targets.labels
        rows = allocate_rows(logits, len(labels), loss.extras)
        at_labels, slopes = torch.empty_like(rows.losses), loss.slopes(Upstream(rows.losses.new_ones(()), None), None)
        _fill("triton", (rows, logits, at_labels), logits, loss.targets, slopes)
        torch.autograd.graph.increment_version(logits)
        ctx.save_for_backward(logits, labels.clamp(0, logits.shape[-1] - 1).long(), at_labels)
        ctx.backend = loss.backend
        return library.differentiable_first(ctx, 1, loss.outputs(rows))

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], d_loss: Tensor | None, *_: None) -> library.Gradients:
        if d_loss is None:
            return None, None
        gradient, columns, at_labels = saved[0].detach(), *saved[1:]
        scale_in_place(ctx.backend, gradient, d_loss)
        rounded_once = (at_labels * d_loss).to(gradient.dtype)
        # This also raises the saved tensor's version, so that a second backward is refused.
        gradient.view(-1, gradient.shape[-1]).scatter_(1, columns[:, None], rounded_once[:, None])
        return gradient, None


def _launch(
    launcher: Launcher[plans.CrossEntropyTiles],
    out: tuple[LossRows, Tensor, Tensor],
    logits: Tensor,
    targets: LossTargets,
    slopes: Slopes,
) -> None:
    kernels, (rows, *written) = import_module("rooftile.ops.cross_entropy.triton_consuming"), out
    count, width, asserts = len(targets.labels), logits.shape[-1], launcher.profile.asserts
    check_labels(targets, width, asserts)
    args = logits, *launches.scoring(logits, targets), rows.losses, rows.stats, rows.predictions, *slopes[:2], *written
    held = teams.plan(launcher.profile, launcher.tiles.held, count, width, logits.itemsize)
    if held and not targets.options.label_smoothing and rows.predictions is None:
        return teams.launch(
            launcher, kernels._consume_held, held, *args, RAGGED=layout.is_ragged(logits), asserts=asserts
        )
    plan = plans.consuming(launcher.profile, launcher.tiles, count, width, logits.itemsize)
    launcher.launch(kernels._consume, plan, *args, RAGGED=layout.is_ragged(logits), asserts=asserts)


_fill = dispatch.CROSS_ENTROPY.filler(_launch)
