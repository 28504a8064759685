"""The step in plain PyTorch, a piece of one tensor at a time. It never waits for the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rooftile.ops.adamw import rounding
from rooftile.ops.adamw.operands import GROUP, GradientScaling, ParameterTensors, StepSettings
from rooftile.runtime import library
from rooftile.runtime.tiling import temporary_size


def sum_of_squares(tensors: Sequence[ParameterTensors]) -> Tensor:
    pieces = (piece for x in tensors for piece in x.grad.flatten().split(temporary_size(x.grad.device)))
    return torch.stack([torch.dot(x, x) for x in map(library.widen, pieces)]).sum()


def update(operands: ParameterTensors, settings: StepSettings, scaling: GradientScaling) -> None:
    weight, grad, steps, *state, number = operands
    changed, size = [weight, *state], temporary_size(weight.device)
    flat = [None if x is None else x.flatten() for x in changed]
    for start, grads in zip(range(0, weight.numel(), size), grad.flatten().split(size), strict=False):
        elements, groups = slice(start, start + size), slice(start // GROUP, (start + size) // GROUP)
        w, first, second, compensation = (x if x is None else x[elements] for x in (*flat[:3], flat[5]))
        first_scales, second_scales = (x if x is None else x[groups] for x in flat[3:5])
        assert w is not None and first is not None and second is not None
        piece = ParameterTensors(w, grads, steps, first, second, first_scales, second_scales, compensation, number)
        if w.itemsize >= 4 and first_scales is None and scaling.skip is None and w.is_cpu:
            _move_in_place(piece, settings, scaling.factor)
            continue
        for target, value in _moved(piece, start, settings, scaling.factor):
            target.copy_(value if scaling.skip is None else value.to(target.dtype).where(scaling.skip == 0, target))
    for x, flattened in zip(changed, flat, strict=True):
        if x is not None and flattened is not None and not x.is_contiguous():
            x.copy_(flattened.view(x.shape))
    steps.add_(1 if scaling.skip is None else (scaling.skip == 0).reshape(()))


def _move_in_place(x: ParameterTensors, settings: StepSettings, factor: Tensor | None) -> None:
    """Update in place, which spares the CPU most temporaries. The step must need no rounding and not be skippable."""
    lr, first_beta, second_beta, eps, weight_decay, _ = settings
    grad, steps = library.cast(x.grad if factor is None else x.grad * factor, x.weight.dtype), float(x.steps) + 1
    x.first.lerp_(grad, 1 - first_beta)
    x.second.mul_(second_beta).addcmul_(grad, grad, value=1 - second_beta)
    divisor = x.second.sqrt().div_(math.sqrt(1 - second_beta**steps)).add_(eps)
    x.weight.mul_(1 - lr * weight_decay).addcdiv_(x.first, divisor, value=-float(lr) / (1 - first_beta**steps))


def _moved(
    x: ParameterTensors, start: int, settings: StepSettings, factor: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor of a flat piece with its new values."""
    lr, first_beta, second_beta, eps, weight_decay, at_random = settings
    dtype, steps = library.compute_dtype(x.weight.dtype), x.steps + 1
    grad = x.grad.to(dtype) if factor is None else x.grad.to(dtype) * factor
    first, second = _read(x.first, x.first_scales).to(dtype), _read(x.second, x.second_scales).to(dtype)
    first, second = first.lerp(grad, 1 - first_beta), (second * second_beta).addcmul_(grad, grad, value=1 - second_beta)
    first_bias, second_bias = (_bias(beta, steps.to(dtype)) for beta in (first_beta, second_beta))
    weight = x.weight.to(dtype) if x.compensation is None else rounding.compensated(x.weight, x.compensation)
    weight = weight * (1 - lr * weight_decay) - lr / first_bias * first / (second.sqrt() / second_bias.sqrt() + eps)

    is_narrow = at_random and x.weight.itemsize == 2
    if not is_narrow and x.first_scales is None:
        return [(x.weight, weight), (x.first, first), (x.second, second)]
    for_weight, *for_moments = rounding.uniforms(steps, x.number, start, x.weight)
    if x.compensation is None:
        pairs = [(x.weight, rounding.at_random(weight, x.weight.dtype, for_weight) if is_narrow else weight)]
    else:
        nearest = weight.to(x.weight.dtype)
        pairs = [(x.weight, nearest), (x.compensation, rounding.compensation_of(weight, nearest, for_weight))]
    moments = (x.first, x.first_scales, first), (x.second, x.second_scales, second)
    for (stored, scales, moment), uniform in zip(moments, for_moments, strict=True):
        if scales is None:
            pairs.append((stored, rounding.at_random(moment, stored.dtype, uniform)))
        else:
            pairs += zip((stored, scales), rounding.encoded(moment, stored.dtype, uniform), strict=True)
    return pairs


def _read(stored: Tensor, scales: Tensor | None) -> Tensor:
    return stored if scales is None else rounding.decoded(stored, scales)


def _bias(beta: float, steps: Tensor) -> Tensor:
    """Return `1 - beta ** steps`, with no cancellation."""
    return -torch.expm1(steps * log_of(beta))


def log_of(beta: float) -> float:
    return math.log(beta) if beta else -1e4
