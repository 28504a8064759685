"""`causal_conv1d`. It saves only its arguments, and backward recomputes the pre-activation sums."""

from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.attention.reach import check_cu_seqlens
from rooftile.ops.convolution import launches, reference
from rooftile.ops.convolution.positions import positions_from
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """A depthwise convolution over each token and those before it. Autocast acts as on `F.conv1d`.

    Args:
        input: (batch, length, channels). The result has its shape and dtype.
        weight: (channels, taps), of any float dtype. The last tap multiplies the current token.
        bias: (channels,), of any float dtype.
        activation: None or "silu".
        cu_seqlens: Cuts the batch's tokens, end to end, into documents that do not see each other. Tokens before its
            first entry or past its last give zeros. Without it, each row is one document.
    """
    checks.tensor("input", input)
    if input.dim() != 3:
        raise ValueError(f"input must have shape (batch, length, channels), got {tuple(input.shape)}")
    batch, length, channels = input.shape
    checks.tensor("weight", weight, device=input.device)
    if weight.dim() != 2 or weight.shape[0] != channels or not weight.shape[1]:
        raise ValueError(f"weight must have shape ({channels}, taps >= 1), got {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, shape=(channels,), device=input.device)
    checks.one_of("activation", activation, (None, "silu"))
    positions = None
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, input.device)
        positions = positions_from(cu_seqlens, batch, length, weight.shape[1])
    bias = None if bias is None else library.autocast(bias)
    return convolve(library.autocast(input), library.autocast(weight), bias, activation == "silu", positions)


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor | None) -> Tensor:
    """Run `causal_conv1d` on arguments that are already checked, in the input's dtype even under autocast.

    Args:
        positions: (batch, length), in int32. Each token's position in its document, with the rows laid end to end.
            Positions may be clamped at `taps - 1` or more. A token with a negative position gives zeros. If None, each
            row is one document.
    """
    backend = dispatch.select("causal_conv1d", input, weight, bias)
    if backend == "torch" or not input.numel():
        return reference.convolve(input, weight, bias, silu, positions)
    output: Tensor = _Convolution.apply(input, weight, bias, positions, silu, backend)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor | None,
        silu: bool,
        backend: Backend,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias, positions)
        ctx.backend, ctx.silu = backend, silu
        return _convolution_forward(backend, input, weight, bias, positions, silu)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (input, weight, bias, positions), needs = saved, list(ctx.needs_input_grad[:3])
        gradients = _convolution_backward(ctx.backend, input, grad, weight, bias, positions, ctx.silu, needs)
        return *gradients, None, None, None


@dispatch.CONVOLUTION.operator(launches.forward, taped=True)
def _convolution_forward(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> Tensor:
    return x.new_empty(x.shape)


@dispatch.CONVOLUTION.operator(launches.backward, taped=True)
def _convolution_backward(
    backend: Backend,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    silu: bool,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    d_input, d_weight, d_bias = map(library.allocate_if, needs, (x, weight, bias))
    return d_input, d_weight, d_bias
