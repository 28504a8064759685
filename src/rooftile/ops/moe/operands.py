"""The records that the operators take.

A slot is one token's choice of one expert. The slots are sorted by expert, and expert e has the sorted rows from
`starts[e]` to `starts[e + 1]`. Rows outside all of these belong to no expert, and are never read.
"""

from typing import Literal, NamedTuple

from torch import Tensor

#: Whether a product's weight is multiplied in FP8. As is usual, only forward lets the matrix units keep narrow sums.
Fp8 = Literal["", "forward", "backward"]


class Routing(NamedTuple):
    starts: Tensor
    #: Each sorted row's slot, and that slot's token.
    slots: Tensor
    tokens: Tensor


class SortedRows(NamedTuple):
    """Sorted row i is `data[order[i]]`, or `data[i]` if there is no order. Its elements are adjacent."""

    data: Tensor
    order: Tensor | None = None

    @property
    def height(self) -> int:
        return (self.data if self.order is None else self.order).shape[0]


class Product(NamedTuple):
    """`x @ weight.T + bias + reduced @ expansion.T`, each row with its expert's matrices. The last term is LoRA's."""

    x: SortedRows
    weight: Tensor
    bias: Tensor | None = None
    reduced: Tensor | None = None
    expansion: Tensor | None = None
    fp8: Fp8 = ""


class Activated(NamedTuple):
    """What the activation's backward pass reads."""

    #: The activation's input. The gate is its first half, even where the weight is interleaved. What a clamp
    #: cuts is infinite.
    before: Tensor
    #: The routing weights by slot, and each sorted row's slot.
    scales: Tensor
    slots: Tensor


class ActivationGradients(NamedTuple):
    #: In the order of the weight's outputs.
    d_before: Tensor | None
    #: The activation's result again, times the routing weights.
    scaled: Tensor | None
    d_scales: Tensor | None
