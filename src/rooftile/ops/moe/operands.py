"""The named tuples that the MoE operators take.

A `slot` is a token-expert pair, numbered by its index in the flattened `expert_ids`. The pairs are sorted by expert,
and expert e has the sorted rows from `starts[e]` to `starts[e + 1]`. Rows outside all of these ranges belong to no
expert, and are never read.
"""

from typing import Literal, NamedTuple

from torch import Tensor

#: Whether a matmul runs in FP8, and in which pass. As is usual, only forward uses fast, low-precision accumulation.
Fp8 = Literal["", "forward", "backward"]


class Routing(NamedTuple):
    starts: Tensor
    #: For each sorted row, the index of its token-expert pair and of its token.
    slots: Tensor
    tokens: Tensor


class SortedRows(NamedTuple):
    """Rows sorted by expert: row i is `data[order[i]]`, or `data[i]` if `order` is None. Each row is contiguous."""

    data: Tensor
    order: Tensor | None = None

    @property
    def height(self) -> int:
        return (self.data if self.order is None else self.order).shape[0]

    def gathered(self) -> Tensor:
        return self.data if self.order is None else self.data.index_select(0, self.order)


class Product(NamedTuple):
    """A grouped matmul, `x @ weight.T + bias + reduced @ expansion.T`. The last term is LoRA's.

    Each row uses its own expert's matrices.
    """

    x: SortedRows
    weight: Tensor
    bias: Tensor | None = None
    reduced: Tensor | None = None
    expansion: Tensor | None = None
    fp8: Fp8 = ""


class Activated(NamedTuple):
    """What the activation's backward pass reads."""

    #: The activation's input. The gate is its first half, even if the weight is interleaved. Values beyond the
    #: activation's `limit` are stored as infinite.
    before: Tensor
    #: The routing weight of each token-expert pair, and the index of each sorted row's pair.
    scales: Tensor
    slots: Tensor


class ActivationGradients(NamedTuple):
    #: The gradient of the activation's input, with its columns in the order of the weight's outputs.
    d_before: Tensor | None
    #: The recomputed activation, times the routing weights.
    scaled: Tensor | None
    d_scales: Tensor | None
