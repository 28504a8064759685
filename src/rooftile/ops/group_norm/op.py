"""`group_norm`. Beside its input it saves each group's mean and scale."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.group_norm import launches, reference
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm` of (batch, channels, ...), also under autocast. The weight and the bias may have any dtype."""
    checks.tensor("input", input, min_dims=2)
    checks.integer("num_groups", num_groups, 1)
    if input.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the input's {input.shape[1]} channels, got {num_groups}")
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None:
            checks.tensor(name, x, shape=input.shape[1:2], device=input.device)
    eps, backend = checks.number("eps", eps, 0), dispatch.select("group_norm", input, weight, bias)
    if backend == "torch" or not input.numel():
        return reference.group_norm(input, num_groups, weight, bias, eps)
    output: Tensor = _GroupNorm.apply(input, weight, bias, num_groups, eps, backend)
    return output


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, backend: Backend
    ) -> Tensor:
        output, statistics = _group_norm_forward(backend, input, groups, weight, bias, eps, library.norm_dtype(input))
        ctx.save_for_backward(input, weight, bias, statistics)
        ctx.backend = backend
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (input, weight, bias, statistics), needs = saved, list(ctx.needs_input_grad[:3])
        return *_group_norm_backward(ctx.backend, input, grad, weight, statistics, bias, needs), None, None, None


@dispatch.GROUP_NORM.operator(launches.forward)
def _group_norm_forward(
    backend: Backend, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[0], groups, 2), dtype=torch.float32)


@dispatch.GROUP_NORM.operator(launches.backward)
def _group_norm_backward(
    backend: Backend,
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    bias: Tensor | None,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    d_input, d_weight, d_bias = map(library.allocate_if, needs, (x, weight, bias))
    return d_input, d_weight, d_bias
