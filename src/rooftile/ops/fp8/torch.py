"""The PyTorch back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.fp8 import reference


def amax(input: Tensor, atomic: bool, out: Tensor) -> None:
    out.copy_(reference.amax(input))


def quantize(
    input: Tensor, known_amax: Tensor | None, atomic: bool, dtype: torch.dtype | None, wide_range: bool,
    amax_epsilon: float, power_of_two: bool, needs: list[bool], multiple: int,
    data: Tensor, transposed: Tensor, scale_inv: Tensor, largest: Tensor,
) -> None:  # fmt: skip
    largest.copy_(reference.amax(input) if known_amax is None else known_amax)
    scale = reference.scale(largest, data.dtype, amax_epsilon, power_of_two)
    torch.reciprocal(scale, out=scale_inv)
    if multiple > 1:
        input = F.pad(input, (0, -input.shape[1] % multiple, 0, -input.shape[0] % multiple))
    cast = reference.cast(input, scale, data.dtype)
    if needs[0]:
        data.copy_(cast)
    if needs[1]:
        transposed.copy_(cast.flatten(0, -2).T)
