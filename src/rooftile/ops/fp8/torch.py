"""The PyTorch back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.fp8 import reference
from rooftile.ops.fp8.launches import Cast, Quantized


def amax(out: Tensor, input: Tensor, atomic: bool) -> None:
    out.copy_(reference.amax(input))


def quantize(out: Quantized, input: Tensor, known_amax: Tensor | None, cast: Cast) -> None:
    out.amax.copy_(reference.amax(input) if known_amax is None else known_amax)
    scale = reference.scale(out.amax, cast.dtype, cast.amax_epsilon, cast.power_of_two)
    torch.reciprocal(scale, out=out.scale_inv)
    if cast.multiple > 1:
        input = F.pad(input, (0, -input.shape[1] % cast.multiple, 0, -input.shape[0] % cast.multiple))
    data = reference.cast(input, scale, cast.dtype)
    if out.data is not None:
        out.data.copy_(data)
    if out.transposed is not None:
        out.transposed.copy_(data.flatten(0, -2).T)
