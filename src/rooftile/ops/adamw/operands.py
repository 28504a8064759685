"""What one step reads and changes."""

from typing import NamedTuple

import torch
from torch import Tensor

#: This many adjacent moments in 8 bits share a scale, which is the largest of their magnitudes.
GROUP = 32
#: A first moment's code is that many times the signed square root of its share of the scale. A second moment's is that
#: many times the fourth root.
FIRST_CODES, SECOND_CODES = 127, 255
#: A compensation counts in this many parts of the distance between two neighbouring values of its weight.
PARTS = 254


class ParameterTensors(NamedTuple):
    """One parameter's tensors. All but the steps and the scales have its shape."""

    weight: Tensor
    grad: Tensor
    #: The steps that it has taken, in fp32.
    steps: Tensor
    #: The moments, in the weight's dtype. If they have scales, they are codes in int8 and in uint8.
    first: Tensor
    second: Tensor
    first_scales: Tensor | None
    second_scales: Tensor | None
    #: What rounding the weight to 16 bits has left over, in int8.
    compensation: Tensor | None
    #: The parameter's place in the optimiser. With the steps, it seeds all random rounding.
    number: int


class StepSettings(NamedTuple):
    lr: float | Tensor
    first_beta: float
    second_beta: float
    eps: float
    weight_decay: float
    #: Whether 16-bit moments are rounded at random, and with them a 16-bit weight that has no compensation.
    at_random: bool


class GradientScaling(NamedTuple):
    """Two numbers on the device: what multiplies each gradient, and whether the step is left out."""

    factor: Tensor | None = None
    skip: Tensor | None = None

    def to(self, device: torch.device) -> "GradientScaling":
        return GradientScaling(*[None if x is None else x.to(device, torch.float32) for x in self])


def smallest_binade(dtype: torch.dtype) -> float:
    """Below this, values count as evenly spaced. In bf16 that keeps the arithmetic clear of fp32's subnormals."""
    return max(torch.finfo(dtype).tiny, 2.0**-100)
