"""The description of one linear layer."""

from typing import NamedTuple, Protocol

from torch import Tensor

from rooftile.ops.fp8.scaling import Scaling
from rooftile.ops.linear.lease import Lease
from rooftile.ops.lora.adapter import Adapter


class Quantization(Protocol):
    """How a packed weight becomes a matrix. That is done in each direction, so that the matrix is never kept."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def dequantize(self, packed: Tensor) -> Tensor: ...

    def tensors(self) -> list[Tensor]:
        """Return the tensors that `dequantize` reads beside the packed weight."""


class Projection(NamedTuple):
    """`input @ weight.T + bias`, plus the adapter's share."""

    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None
    quantization: Quantization | None = None
    #: How the weight's three matmuls are done in FP8. With None they are done in the input's dtype, or autocast's.
    recipe: Scaling | None = None
    #: The adapter's dropout mask, if it has been drawn beforehand.
    kept: Tensor | None = None
    #: If a trainer's step has lent the weight, this casts it and makes its gradient.
    lease: Lease | None = None

    @property
    def outputs(self) -> int:
        return (self.weight if self.quantization is None else self.quantization).shape[0]

    @property
    def inputs(self) -> int:
        return (self.weight if self.quantization is None else self.quantization).shape[1]
