"""The PyTorch back end."""

import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.fp8 import reference
from rooftile.ops.fp8.launches import Cast, Quantized, QuantizedRows


def amax(out: Tensor, input: Tensor, atomic: bool) -> None:
    out.copy_(reference.amax(input))


def quantize(out: Quantized, input: Tensor, known_amax: Tensor | None, cast: Cast) -> None:
    out.amax.copy_(reference.amax(input) if known_amax is None else known_amax)
    scale = reference.scale(out.amax, cast.dtype, cast.amax_epsilon, cast.power_of_two)
    out.scale_inv.copy_(_inverse(scale, out.amax, cast))
    data = reference.cast(_padded(input, cast.multiple), scale, cast.dtype)
    if out.data is not None:
        out.data.copy_(data)
    if out.transposed is not None:
        out.transposed.copy_(data.flatten(0, -2).T)


def quantize_rows(out: QuantizedRows, input: Tensor, cast: Cast) -> None:
    input = _padded(input, cast.multiple)
    for x, data, scale_inv in (input, out.data, out.scale_inv), (input.T, out.transposed, out.transposed_scale_inv):
        if data is not None and scale_inv is not None:
            largest = reference.row_amax(x)
            scale = reference.scale(largest, cast.dtype)
            scale_inv.copy_(_inverse(scale, largest, cast))
            data.copy_(reference.cast(x, scale[:, None], cast.dtype))


def _padded(x: Tensor, multiple: int) -> Tensor:
    return x if multiple == 1 else F.pad(x, (0, -x.shape[1] % multiple, 0, -x.shape[0] % multiple))


def _inverse(scale: Tensor, largest: Tensor, cast: Cast) -> Tensor:
    return scale.reciprocal().where(largest.isfinite(), largest) if cast.keeps_inf else scale.reciprocal()
