"""The tensors and settings that one AdamW step reads and changes."""

from typing import NamedTuple

import torch
from torch import Tensor

#: This many adjacent 8-bit moments share a scale, which is the largest of their magnitudes.
GROUP = 32
#: A first moment's code is FIRST_CODES times the signed square root of moment / scale. A second moment's code is
#: SECOND_CODES times the fourth root of moment / scale.
FIRST_CODES, SECOND_CODES = 127, 255
#: A compensation's unit is the distance between two neighbouring values of its weight, divided by this number.
PARTS = 254
#: The random numbers for a tensor's weights, first moments and second moments each start from a hash, and go up by one
#: of these over 2^23 from one element to the next, modulo 1. An element's numbers in different steps are independent.
#: The strides are the fractional parts of the golden ratio and of the roots of 2 and 3, which spread most evenly.
NOISE_STRIDES = (5184445, 3474675, 6140887)


class ParameterTensors(NamedTuple):
    """One parameter's tensors. All but `steps` and the scales have the parameter's shape."""

    weight: Tensor
    grad: Tensor
    #: The count of steps that this parameter has taken, in fp32.
    steps: Tensor
    #: The moments, in the weight's dtype. If they have scales, they are codes in int8 and in uint8.
    first: Tensor
    second: Tensor
    first_scales: Tensor | None
    second_scales: Tensor | None
    #: The error left by rounding the weight to 16 bits, in int8.
    compensation: Tensor | None
    #: The parameter's index in the optimiser. Together with `steps`, it seeds the stochastic rounding.
    number: int


class StepSettings(NamedTuple):
    lr: float | Tensor
    first_beta: float
    second_beta: float
    eps: float
    weight_decay: float
    #: Whether to round stochastically: 16-bit moments, and any 16-bit weight that has no compensation.
    at_random: bool


class GradientScaling(NamedTuple):
    """Two optional scalars on the device: a factor for every gradient, and a flag that skips the step if nonzero."""

    factor: Tensor | None = None
    skip: Tensor | None = None

    def to(self, device: torch.device) -> "GradientScaling":
        return GradientScaling(*[None if x is None else x.to(device, torch.float32) for x in self])


def smallest_binade(dtype: torch.dtype) -> float:
    """Return the magnitude below which the dtype's values are treated as evenly spaced.

    For bf16 it is raised, to keep the arithmetic clear of fp32's subnormals.
    """
    return max(torch.finfo(dtype).tiny, 2.0**-100)


def noise_bits(dtype: torch.dtype) -> int:
    """Return how many random bits round a value of the dtype. With more, adding them in fp32 could round too."""
    return 12 if dtype == torch.float16 else 15
