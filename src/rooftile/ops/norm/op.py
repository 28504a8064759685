"""The norms. Backward reads each row anyway, so they save no statistics and recompute them there."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.dispatch import NORM
from rooftile.ops.layer_norm.launches import LayerNormOptions
from rooftile.ops.layer_norm.op import LayerNormFunction
from rooftile.ops.norm import launches, reference
from rooftile.ops.norm.launches import RMSOptions, written_dtype
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend
from rooftile.runtime.library import allocate_if


def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: str = "llama",
    gate: Tensor | None = None,
) -> Tensor:
    """Return `input * rsqrt(mean(input ** 2) + eps) * (weight + offset)`, over the last dimension.

    Args:
        offset: Added to the weight, as Gemma does with 1. Without a weight it is ignored.
        casting: "llama" rounds the normalised value to the input's dtype before scaling it, and returns the promoted
            dtype. "gemma" (or "none") rounds once, to the input's dtype.
        gate: A tensor of the input's shape. The result is multiplied by `silu(gate)`, and has the input's dtype.
    """
    if dtensor.among(input, weight, gate):
        function = partial(rms_norm, eps=eps, offset=offset, casting=casting)
        rows = {} if gate is None else {"gate": gate}
        return dtensor.map_rows(function, {"input": input, **rows}, {"weight": (weight, ())})
    options = _check_rms(input, weight, eps, offset, casting)
    if gate is not None:
        checks.tensor("gate", gate, shape=input.shape, device=input.device)
    # The layer norm's kernels are the ones that take a gate.
    backend = dispatch.select("rms_norm" if gate is None else "gated_rms_norm", input, weight, gate)
    if backend == "torch":
        return reference.rms_norm(input, weight, eps, offset=offset, casting=casting, gate=gate)
    if gate is None:
        return cast(Tensor, _RmsNormFunction.apply(input, None, weight, options, backend))
    gated = LayerNormOptions(input.dtype, options.eps, False, options.offset, options.rounding or torch.float32)
    return cast(Tensor, LayerNormFunction.apply(input, None, gate, weight, None, gated, backend))


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: str = "llama",
) -> tuple[Tensor, Tensor]:
    """Return the `rms_norm` of `input + residual`, and the sum itself.

    The sum has the promoted dtype, so an fp32 residual stays fp32. The norm's dtype follows `input`.
    """
    if dtensor.among(input, residual, weight):
        function = partial(add_rms_norm, eps=eps, offset=offset, casting=casting)
        return dtensor.map_rows(function, {"input": input, "residual": residual}, {"weight": (weight, ())})
    options = _check_rms(input, weight, eps, offset, casting)
    checks.tensor("residual", residual, shape=input.shape, device=input.device)
    backend = dispatch.select("add_rms_norm", input, residual, weight)
    if backend == "torch":
        return reference.add_rms_norm(input, residual, weight, eps, offset=offset, casting=casting)
    output, summed = _RmsNormFunction.apply(input, residual, weight, options, backend)
    return output, summed if input.requires_grad or residual.requires_grad else summed.detach()


def norm_of_stream(
    stream: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `rms_norm` of `stream + branch`, and the sum itself. The arguments must already be checked.

    Later uses of the residual stream should take the second result, even with no branch: the backward kernel then adds
    their gradient to the norm's.

    Args:
        dtype: The norm is cast to this dtype. If it would otherwise be fp32, the kernel does the cast.
    """
    name = "rms_norm" if branch is None else "add_rms_norm"
    if dtensor.among(stream, branch, weight):
        if branch is not None:
            function = partial(norm_of_stream, eps=eps, offset=offset, casting=casting, dtype=dtype)
            return dtensor.map_rows(function, {"stream": stream, "branch": branch}, {"weight": (weight, ())})
        normed = rms_norm(stream, weight, eps, offset=offset, casting=casting)
    elif (backend := dispatch.select(name, stream, branch, weight)) == "torch":
        stream = stream if branch is None else stream + branch
        normed = reference.rms_norm(stream, weight, eps, offset=offset, casting=casting)
    else:
        of_sum = stream.dtype if branch is None else torch.promote_types(stream.dtype, branch.dtype)
        rounding = of_sum if casting == "llama" else None
        options = RMSOptions(eps, offset, rounding, written_dtype(of_sum, weight, casting, dtype))
        if branch is not None:
            normed, summed = _RmsNormFunction.apply(stream, branch, weight, options, backend)
            stream = summed if stream.requires_grad or branch.requires_grad else summed.detach()
        elif stream.requires_grad:
            normed, stream = _RMSNormAndInput.apply(stream, None, weight, options, backend)
        else:
            normed = _RmsNormFunction.apply(stream, None, weight, options, backend)
    return normed if dtype is None else library.cast(normed, dtype), stream


def dyt(input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh, `weight * tanh(alpha * input) + bias`, in the input's dtype. `alpha` has one element."""
    if dtensor.among(input, alpha, weight, bias):
        return dtensor.map_rows(
            dyt, {"input": input}, {"alpha": (alpha, ()), "weight": (weight, [-1]), "bias": (bias, [-1])}, whole=None
        )
    checks.tensor("input", input, min_dims=1)
    checks.single("alpha", alpha, device=input.device)
    checks.tensor("weight", weight, shape=input.shape[-1:], device=input.device)
    if bias is not None:
        checks.tensor("bias", bias, shape=input.shape[-1:], device=input.device)
    backend = dispatch.select("dyt", input, alpha, weight, bias)
    if backend == "torch":
        return reference.dyt(input, alpha, weight, bias)
    output: Tensor = _DyT.apply(input, alpha, weight, bias, backend)
    return output


def poly_norm(input: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Return `weight[0] * N(x ** 3) + weight[1] * N(x ** 2) + weight[2] * N(x) + bias`, in the input's dtype.

    N is the RMS norm with no weight, and `bias` has one element.
    """
    if dtensor.among(input, weight, bias):
        return dtensor.map_rows(
            partial(poly_norm, eps=eps), {"input": input}, {"weight": (weight, ()), "bias": (bias, ())}
        )
    checks.tensor("input", input, min_dims=1)
    checks.tensor("weight", weight, shape=(3,), device=input.device)
    if bias is not None:
        checks.single("bias", bias, device=input.device)
    eps = checks.number("eps", eps, 0)
    backend = dispatch.select("poly_norm", input, weight, bias)
    if backend == "torch":
        return reference.poly_norm(input, weight, bias, eps)
    output: Tensor = _PolyNorm.apply(input, weight, bias, eps, backend)
    return output


def _check_rms(input: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str) -> RMSOptions:
    checks.tensor("input", input, min_dims=1)
    if weight is not None:
        checks.tensor("weight", weight, shape=input.shape[-1:], device=input.device)
    checks.one_of("casting", casting, ("llama", "gemma", "none"))
    rounding, dtype = input.dtype if casting == "llama" else None, written_dtype(input.dtype, weight, casting)
    return RMSOptions(checks.number("eps", eps, 0), checks.number("offset", offset), rounding, dtype)


class _RmsNormFunction(torch.autograd.Function):
    recomputed = 1

    @staticmethod
    def recompute(ctx: Any) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return _rms_norm_forward(ctx.backend, x, None, weight, ctx.options)

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, residual: Tensor | None, weight: Tensor | None, options: RMSOptions, backend: Backend
    ) -> Tensor | tuple[Tensor, Tensor]:
        output, summed = _rms_norm_forward(backend, input, residual, weight, options)
        ctx.save_for_backward(input if summed is None else summed, weight)
        ctx.backend, ctx.options = backend, options
        ctx.dtypes = input.dtype, input.dtype if residual is None else residual.dtype
        if summed is None:
            return output
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return output, summed

    @staticmethod
    @library.first_order
    def backward(
        ctx: Any, saved: tuple[Tensor, ...], grad: Tensor | None, d_sum: Tensor | None = None
    ) -> library.Gradients:
        needs, (x, weight) = ctx.needs_input_grad, saved
        if grad is None:
            return d_sum, d_sum if needs[1] else None, None, None, None
        # The input and the residual get the same gradient, which is written once if their dtypes agree.
        shared = needs[0] and needs[1] and ctx.dtypes[0] == ctx.dtypes[1]
        written = [needs[0], needs[1] and not shared, needs[2]]
        d_input, d_residual, d_weight = _rms_norm_backward(
            ctx.backend, x, weight, grad, d_sum, ctx.options, ctx.dtypes, written
        )
        return d_input, d_input if shared else d_residual, d_weight, None, None


class _RMSNormAndInput(_RmsNormFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            # Return a view, since PyTorch 2.11's compiler gives a zero gradient to an argument returned as it is.
            return _RmsNormFunction.forward(ctx, input, *args), input.view_as(input)
        ctx.set_materialize_grads(False)
        return _RmsNormFunction.forward(ctx, input, *args), input


class _DyT(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(input, alpha, weight, bias)
        ctx.backend = backend
        return _dyt_forward(backend, input, alpha, weight, bias)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        input, alpha, weight, bias = saved
        return *_dyt_backward(ctx.backend, input, alpha, weight, grad, bias, list(ctx.needs_input_grad[:4])), None


class _PolyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, eps: float, backend: Backend) -> Tensor:
        ctx.save_for_backward(input, weight, bias)
        ctx.backend, ctx.eps = backend, eps
        return _poly_norm_forward(backend, input, weight, bias, eps)

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        (input, weight, bias), needs = saved, list(ctx.needs_input_grad[:3])
        return *_poly_norm_backward(ctx.backend, input, weight, grad, ctx.eps, bias, needs), None, None


@NORM.operator(launches.rms_norm_forward, taped=True)
def _rms_norm_forward(
    backend: Backend, input: Tensor, residual: Tensor | None, weight: Tensor | None, options: RMSOptions
) -> tuple[Tensor, Tensor | None]:
    summed = None if residual is None else allocate_if(True, input, torch.promote_types(input.dtype, residual.dtype))
    return input.new_empty(input.shape, dtype=options.dtype), summed


@NORM.operator(launches.rms_norm_backward, taped=True)
def _rms_norm_backward(
    backend: Backend,
    x: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    d_sum: Tensor | None,
    options: RMSOptions,
    dtypes: tuple[torch.dtype, torch.dtype],
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    d_input, d_residual = allocate_if(needs[0], x, dtypes[0]), allocate_if(needs[1], x, dtypes[1])
    return d_input, d_residual, allocate_if(needs[2], weight)


@NORM.operator(launches.dyt_forward, taped=True)
def _dyt_forward(backend: Backend, input: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty(input.shape)


@NORM.operator(launches.dyt_backward, taped=True)
def _dyt_backward(
    backend: Backend, input: Tensor, alpha: Tensor, weight: Tensor, grad: Tensor, bias: Tensor | None, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    d_input, d_alpha, d_weight, d_bias = map(allocate_if, needs, (input, alpha, weight, bias))
    return d_input, d_alpha, d_weight, d_bias


@NORM.operator(launches.poly_forward, taped=True)
def _poly_norm_forward(backend: Backend, input: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return input.new_empty(input.shape)


@NORM.operator(launches.poly_backward, taped=True)
def _poly_norm_backward(
    backend: Backend, input: Tensor, weight: Tensor, grad: Tensor, eps: float, bias: Tensor | None, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return allocate_if(needs[0], input), allocate_if(needs[1], weight), allocate_if(needs[2], bias)
