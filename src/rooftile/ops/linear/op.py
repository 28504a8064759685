"""`project`: up to three linear layers on one input, which is cast and saved once for them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rooftile.ops.linear import group
from rooftile.ops.linear.projection import Projection
from rooftile.runtime import library

#: A linear layer whose tensors we can use directly, or any other layer as a callable.
Linear = Projection | Callable[[Tensor], Tensor]


def project(input: Tensor, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """Return each layer's output. The arguments must already be checked."""
    if (projections := as_one_group(layers)) is not None:
        return _run(input, projections)
    return [_run(input, [x])[0] if isinstance(x, Projection) else x(input) for x in layers]


def as_one_group(layers: Sequence[Linear]) -> list[Projection] | None:
    """Return the layers if they are all `Projection`s with the same `recipe`, and otherwise None."""
    projections = [x for x in layers if isinstance(x, Projection)]
    same = len(projections) == len(layers) and all(x.recipe == projections[0].recipe for x in projections)
    return projections if same else None


def prepared(input: Tensor, projections: Sequence[Projection]) -> Tensor:
    """Return the input autocast and contiguous. FP8 with no adapters takes any dtype and layout, so it skips that."""
    straight = projections[0].recipe is not None and all(x.adapter is None for x in projections)
    return input if straight else library.autocast(input).contiguous()


def _run(input: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    input = prepared(input, projections)
    how, tensors = group.flatten(projections, input)
    outputs: tuple[Tensor, ...] = _Projections.apply(input, how, *tensors)
    return outputs


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, how: group.Group, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = group.forward(how, input, tensors)
        ctx.save_for_backward(*saved)
        ctx.how = how
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> library.Gradients:
        group.refuse_second_order(ctx.how)
        return _backward(ctx, *grads)


@library.first_order
def _backward(ctx: Any, saved: tuple[Tensor, ...], *grads: Tensor) -> library.Gradients:
    backward = group.Backward(ctx.how, saved, grads, ctx.needs_input_grad[0])
    return backward.d_input, None, *backward.parameter_gradients(ctx.needs_input_grad[2:])
