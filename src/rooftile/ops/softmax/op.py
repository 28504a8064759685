"""`softmax` and `log_softmax`. Each saves only its output."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.ops import dispatch
from rooftile.ops.softmax import launches, reference
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax`. With `dtype=torch.float32`, 16-bit input is widened inside the kernel."""
    return _softmax(input, dim, dtype, log=False)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`. With `dtype=torch.float32`, 16-bit input is widened inside the kernel."""
    return _softmax(input, dim, dtype, log=True)


def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    if dtensor.among(input):
        return dtensor.map_rows(
            partial(_softmax, dim=dim, dtype=dtype, log=log), {"input": input}, {}, whole=checks.integer("dim", dim)
        )
    checks.one_of("dtype", dtype, (None, *checks.FLOATS))
    checks.tensor("input", input, checks.FLOATS if dtype is None else (*checks.FLOATS, *checks.INTEGERS, torch.bool))
    dims = max(1, input.dim())
    if not -dims <= checks.integer("dim", dim) < dims:
        raise IndexError(f"dim must be in [{-dims}, {dims - 1}] for input of shape {tuple(input.shape)}, got {dim}")
    if dtype is None:
        dtype = library.norm_dtype(input)
    elif dtype != torch.float32 or input.dtype not in (torch.bfloat16, torch.float16):
        input = input.to(dtype)
    backend = dispatch.select("log_softmax" if log else "softmax", input)
    if backend == "torch":
        return (reference.log_softmax if log else reference.softmax)(input, dim, dtype)
    output: Tensor = _Softmax.apply(input, dim % dims, dtype, log, backend)
    return output


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, dtype: torch.dtype, log: bool, backend: Backend) -> Tensor:
        output = softmax_forward(backend, input, dim, log, dtype)
        ctx.save_for_backward(output)
        ctx.backend, ctx.options = backend, (dim, log, input.dtype)
        return output

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor) -> library.Gradients:
        return softmax_backward(ctx.backend, saved[0], grad, *ctx.options), None, None, None, None


@dispatch.SOFTMAX.operator(launches.forward)
def softmax_forward(backend: Backend, input: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype)


@dispatch.SOFTMAX.operator(launches.backward)
def softmax_backward(backend: Backend, output: Tensor, grad: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    return output.new_empty(output.shape, dtype=dtype)
