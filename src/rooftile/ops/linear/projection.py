"""The description of one linear layer."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rooftile.ops.fp8.scaling import Scaling
from rooftile.ops.linear.lease import Lease
from rooftile.ops.lora.adapter import Adapter


class Quantization(Protocol):
    """Turns a quantised weight into a matrix. Forward and backward each do that, so the matrix is never saved."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def dequantize(self, packed: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Return the matrix in this dtype, or for None in the dtype from which it was quantised."""

    def tensors(self) -> list[Tensor]:
        """Return the tensors that `dequantize` reads beside the packed weight."""


class Projection(NamedTuple):
    """A linear layer: `input @ weight.T + bias`, plus the adapter's output."""

    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None
    quantization: Quantization | None = None
    #: The FP8 scaling of the weight's three matmuls. With None, they run in the input's dtype, or autocast's.
    recipe: Scaling | None = None
    #: The adapter's dropout mask, if it has been drawn beforehand.
    kept: Tensor | None = None
    #: Set during a trainer's step, to cache the weight's cast and accumulate its gradient.
    lease: Lease | None = None

    @property
    def outputs(self) -> int:
        return (self.weight if self.quantization is None else self.quantization).shape[0]

    @property
    def inputs(self) -> int:
        return (self.weight if self.quantization is None else self.quantization).shape[1]
