"""A group of layers on one input, as part of an autograd Function: what it takes, saves and gives back.

Small models wait for this code and not for the GPU, so it is written flat.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.ops import dispatch
from rooftile.ops.lora import operators, plans
from rooftile.ops.lora.adapter import Adapter, working_dtype
from rooftile.ops.lora.launches import Adapters, Sums
from rooftile.runtime import library
from rooftile.runtime.backends import Backend

Unpack = Callable[[Tensor], Tensor]


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None
    #: Makes a matrix of a quantised weight. That is done in each direction, so that the matrix is never kept.
    unpack: Unpack | None = None
    #: "tensor" or "row", if the output and the input's gradient are multiplied in FP8.
    scaling: str = ""
    #: The adapter's dropout mask, if it has been drawn beforehand.
    kept: Tensor | None = None


class Group(NamedTuple):
    """Up to `plans.TOGETHER` projections without their tensors. Those with adapters come first.

    Their tensors are every weight, then every bias, then each adapter's A and B.
    """

    backend: Backend
    #: Of the layers' matmuls, and of the adapters'.
    dtype: torch.dtype
    adapter_dtype: torch.dtype
    #: Each one's place among the projections as they were given.
    order: list[int]
    unpacks: list[Unpack | None]
    scalings: list[str]
    dropouts: list[float]
    masks: list[Tensor | None]
    scales: list[float]
    saves_input: bool


def flatten(projections: Sequence[Projection], input: Tensor) -> tuple[Group, list[Any]]:
    order = [i for i, projection in enumerate(projections) if projection.adapter is not None]
    order += [i for i, projection in enumerate(projections) if projection.adapter is None]
    weights, biases, unpacks, scalings, matrices, dropouts, masks, scales = [], [], [], [], [], [], [], []
    backend, dtype, saves_input = dispatch.select("lora_linear", input), input.dtype, False
    for i in order:
        weight, bias, adapter, unpack, scaling, kept = projections[i]
        weights += [weight]
        biases += [bias]
        unpacks += [unpack]
        scalings += [scaling]
        saves_input |= weight.requires_grad
        if adapter is not None:
            a, b, scale, dropout = adapter
            matrices += [a.contiguous(), b.contiguous()]
            dropouts += [dropout]
            masks += [kept]
            scales += [scale / (1 - dropout) if dropout < 1 else 0.0]
            saves_input |= a.requires_grad
            (rank, inputs), wide = a.shape, torch.float64 in (a.dtype, b.dtype)
            if wide or not 0 < rank <= plans.MAX_RANK or max(inputs, b.size(0)) > plans.MAX_WIDTH:
                backend = "torch"
    adapter_dtype = working_dtype(matrices[0], dtype) if matrices else dtype
    group = Group(backend, dtype, adapter_dtype, order, unpacks, scalings, dropouts, masks, scales, saves_input)
    return group, weights + biases + matrices


def forward(group: Group, input: Tensor, tensors: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """The outputs, and what `Backward` needs beside the input, which must be dense."""
    count, dtype, adapters = len(group.order), group.dtype, _adapters(group, input, tensors)
    biases = [None if bias is None else bias.to(dtype) for bias in tensors[count : 2 * count]]
    weights = _matrices(group, tensors)
    outputs, reduced = operators.forward(
        group.backend, input, weights, biases, adapters, group.adapter_dtype, group.scalings
    )
    return [outputs[group.order.index(i)] for i in range(count)], [*tensors, *adapters.kept, reduced]


def without_outputs(group: Group, input: Tensor, tensors: Sequence[Any]) -> list[Any]:
    """`forward`'s second result alone, which takes none of the layers' own matmuls."""
    adapters = _adapters(group, input, tensors)
    return [*tensors, *adapters.kept, operators.reduce(input, adapters, group.adapter_dtype)]


def draw_mask(like: Tensor, shape: Sequence[int], dropout: float) -> Tensor:
    return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout)


def _adapters(group: Group, input: Tensor, tensors: Sequence[Any]) -> Adapters:
    start, masks = 2 * len(group.order), zip(group.dropouts, group.masks, strict=True)
    kept = [draw_mask(input, input.shape, p) if p and mask is None else mask for p, mask in masks]
    return Adapters(list(tensors[start::2]), list(tensors[start + 1 :: 2]), kept, group.scales)


class Backward:
    """In two steps, since an MLP recomputes its last projection's input from that input's gradient."""

    def __init__(self, group: Group, saved: Sequence[Any], grads: Sequence[Tensor], input_needs: bool) -> None:
        start, end = 2 * len(group.order), len(saved) - 1 - len(group.scales)
        adapters = Adapters(
            list(saved[start:end:2]), list(saved[start + 1 : end : 2]), list(saved[end:-1]), group.scales
        )
        self._group, self._saved, self._adapters = group, saved, adapters
        self._grads = [grads[i].contiguous() for i in group.order]
        weights = _matrices(group, saved) if input_needs else []
        self.d_input, self._d_reduced = operators.backward(
            group.backend, saved[-1], self._grads, weights, adapters, group.scalings
        )

    def parameter_gradients(self, input: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
        """One for each of the group's tensors. `input` is needed if it `saves_input`."""
        group, grads, count = self._group, self._grads, len(self._grads)
        found: list[Tensor | None] = [None] * (2 * count)
        for i in range(count) if True in needs[: 2 * count] else ():
            weight, bias, grad = self._saved[i], self._saved[count + i], dense.as_rows(grads[i])
            if needs[i]:
                assert input is not None
                found[i] = dense.product(grad.T, dense.as_rows(input), weight.dtype)
            if needs[count + i]:
                found[count + i] = grad.sum(0, dtype=library.compute_dtype(grad.dtype)).to(bias.dtype)
        wanted, sums = list(needs[2 * count :]), Sums(input, self._saved[-1], self._d_reduced)
        results = iter(
            operators.gradients(group.backend, sums, grads, self._adapters, wanted) if True in wanted else ()
        )
        return found + [next(results) if need else None for need in wanted]


def _matrices(group: Group, tensors: Sequence[Any]) -> list[Tensor]:
    weights = [x if unpack is None else unpack(x) for unpack, x in zip(group.unpacks, tensors, strict=False)]
    return [x if x.dtype == group.dtype else x.to(group.dtype) for x in weights]
