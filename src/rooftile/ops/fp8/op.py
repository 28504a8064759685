"""`amax` and `quantize_fp8`. Neither has a gradient."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.fp8 import launches
from rooftile.ops.fp8 import torch as in_pytorch
from rooftile.ops.fp8.launches import Cast, Quantized, QuantizedRows
from rooftile.runtime import backends, checks, library
from rooftile.runtime.backends import Backend
from rooftile.runtime.devices import device_name, fp8_formats
from rooftile.runtime.profiles import FP8


@library.record
@dataclass(frozen=True)
class Fp8Tensor:
    """A quantised tensor, whose value is `data * scale_inv`."""

    data: Tensor
    #: Both are fp32 scalars. `amax` covers the whole process group, and is taken before `amax_epsilon` applies.
    scale_inv: Tensor
    amax: Tensor
    #: The contiguous transpose, of shape (last dimension, all the others), or None unless it was asked for.
    transposed: Tensor | None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.to(library.compute_dtype(dtype)) * self.scale_inv).to(dtype)


def amax(input: Tensor, *, strategy: str | None = None) -> Tensor:
    """Return the largest magnitude as an fp32 scalar: 0 for an empty tensor, and NaN if any element is.

    Args:
        strategy: "two_stage" or "atomic", which give the same bits. The default is ROOFTILE_AMAX, or else the first.
    """
    checks.tensor("input", input)
    return _amax(dispatch.select("amax", input), input.detach(), is_atomic(strategy))


def quantize_fp8(
    input: Tensor,
    dtype: torch.dtype | None = None,
    *,
    amax_epsilon: float = 0.0,
    power_of_two: bool = False,
    transpose: bool = False,
    process_group: Any = None,
) -> Fp8Tensor:
    """Scale a tensor so that its largest magnitude is the format's, and round it to nearest even.

    Args:
        dtype: An FP8 format. The default is the device's e4m3.
        amax_epsilon: The scale comes from at least this magnitude.
        power_of_two: Rounds the scale down to a power of two.
        transpose: Also writes the transposed copy, in the same pass.
        process_group: Its ranks take the largest of their magnitudes, and so share a scale.
    """
    checks.tensor("input", input, min_dims=2 if transpose else 0)
    checks.one_of("dtype", dtype, (None, *FP8))
    epsilon, backend = checks.number("amax_epsilon", amax_epsilon, 0), dispatch.select("quantize_fp8", input)
    cast, known = Cast(checked_format(input.device, dtype), is_atomic(None), epsilon, bool(power_of_two)), None
    if process_group is not None:
        # As integers, magnitudes keep their order, and no collective can drop a NaN.
        bits = _amax(backend, input.detach(), cast.atomic).view(torch.int32).clone()
        torch.distributed.all_reduce(bits, torch.distributed.ReduceOp.MAX, process_group)
        known = bits.view(torch.float32)
    data, transposed, scale_inv, largest = quantize(backend, input.detach(), known, cast, [True, bool(transpose)])
    assert data is not None
    return Fp8Tensor(data, scale_inv, largest, transposed)


def is_atomic(strategy: str | None) -> bool:
    name = "strategy"
    if strategy is None:
        name, strategy = "ROOFTILE_AMAX", os.environ.get("ROOFTILE_AMAX") or "two_stage"
    checks.one_of(name, strategy, ("two_stage", "atomic"))
    return strategy == "atomic"


def checked_format(device: torch.device, dtype: torch.dtype | None, wide_range: bool = False) -> torch.dtype:
    """Return `dtype` if the device has it. The default is the device's e4m3, or with `wide_range` its e5m2."""
    formats = [FP8[number] for number in _format_numbers(device)]
    dtype = dtype or (formats or FP8)[int(wide_range)]
    if dtype not in formats:
        known = f"only {' and '.join(map(str, formats))}" if formats else "no FP8 format"
        raise ValueError(f"dtype must be a format of this device, got {dtype}: {device_name(device)} has {known}")
    return dtype


@backends.constant
def _format_numbers(device: torch.device) -> tuple[int, ...]:
    return tuple(map(FP8.index, fp8_formats(device)))


@dispatch.FP8.operator(launches.amax, in_pytorch.amax, taped=True)
def _amax(backend: Backend, input: Tensor, atomic: bool) -> Tensor:
    return input.new_empty((), dtype=torch.float32)


@dispatch.FP8.operator(launches.quantize, in_pytorch.quantize, taped=True)
def quantize(backend: Backend, input: Tensor, known_amax: Tensor | None, cast: Cast, needs: list[bool]) -> Quantized:
    return allocate_quantized(input, cast, needs)


def allocate_quantized(input: Tensor, cast: Cast, needs: list[bool]) -> Quantized:
    """Allocate a cast's outputs. `needs` has one flag for the data, and one for its transpose."""
    shape = _padded_shape(input, cast)
    data = input.new_empty(shape, dtype=cast.dtype) if needs[0] else None
    transposed = input.new_empty((shape[-1], math.prod(shape[:-1])), dtype=cast.dtype) if needs[1] else None
    return Quantized(data, transposed, *[input.new_empty((), dtype=torch.float32) for _ in range(2)])


@dispatch.FP8.operator(launches.quantize_rows, in_pytorch.quantize_rows)
def quantize_rows(backend: Backend, input: Tensor, cast: Cast, needs: list[bool]) -> QuantizedRows:
    """Quantise a matrix with a scale for each row. The transpose has scales for its own rows."""
    shape, results = _padded_shape(input, cast), []
    for need, (rows, width) in zip(needs, (shape, shape[::-1]), strict=True):
        results.append(input.new_empty((rows, width), dtype=cast.dtype) if need else None)
        results.append(input.new_empty(rows, dtype=torch.float32) if need else None)
    return QuantizedRows(*results)


def _padded_shape(input: Tensor, cast: Cast) -> list[int]:
    return [(size + cast.multiple - 1) // cast.multiple * cast.multiple for size in input.shape]
