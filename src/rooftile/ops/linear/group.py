"""Forward and backward for linear layers that share an input, as building blocks for autograd Functions.

In small models this Python code, and not the GPU, is the bottleneck, so it avoids nested calls.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.matmul.recipe import Operand, ProductShape, saved_operands
from rooftile.ops import dispatch
from rooftile.ops.fp8.scaling import Scaling
from rooftile.ops.glu.launches import Activation
from rooftile.ops.linear.lease import Lease
from rooftile.ops.linear.projection import Projection, Quantization
from rooftile.ops.lora import fused, operators, plans
from rooftile.ops.lora.adapter import working_dtype
from rooftile.ops.lora.launches import Adapters, Sums
from rooftile.runtime import library
from rooftile.runtime.backends import Backend

#: A matrix in FP8, and its transpose.
Cast = tuple[Operand, Operand]


class Group(NamedTuple):
    """The settings of up to `plans.TOGETHER` projections that share an input and a `recipe` (FP8 scaling, or None).

    Projections with adapters come first. The tensors are passed separately: every weight, then every bias, then each
    adapter's A and B.
    """

    backend: Backend
    recipe: Scaling | None
    inputs: int
    #: The dtypes of the input, of the outputs, and of the adapters' matmuls.
    input_dtype: torch.dtype
    dtype: torch.dtype
    adapter_dtype: torch.dtype
    #: Each projection's index in the caller's original order.
    order: list[int]
    quantizations: list[Quantization | None]
    leases: list[Lease | None]
    #: The dtype of each weight's gradient, or None if the weight is frozen.
    weight_dtypes: list[torch.dtype | None]
    dropouts: list[float]
    masks: list[Tensor | None]
    scales: list[float]
    #: Whether the input, any weight, and any adapter's A need a gradient. The last two are computed from the input.
    input_trains: bool
    weights_train: bool
    adapters_train: bool


def flatten(projections: Sequence[Projection], input: Tensor) -> tuple[Group, list[Any]]:
    order = [i for i, projection in enumerate(projections) if projection.adapter is not None]
    order += [i for i, projection in enumerate(projections) if projection.adapter is None]
    weights, biases, quantizations, trained, matrices, dropouts, masks, scales = [], [], [], [], [], [], [], []
    backend, learns = dispatch.select("lora_linear", input), torch.is_grad_enabled()
    weights_train = adapters_train = False
    for i in order:
        weight, bias, adapter, quantization, _, kept, _ = projections[i]
        weights += [weight]
        biases += [bias]
        quantizations += [quantization]
        trained += [weight.dtype if learns and weight.requires_grad else None]
        weights_train |= learns and weight.requires_grad
        if adapter is not None:
            a, b, scale, dropout = adapter
            matrices += [a.contiguous(), b.contiguous()]
            dropouts += [dropout]
            masks += [kept]
            scales += [scale / (1 - dropout) if dropout < 1 else 0.0]
            adapters_train |= learns and a.requires_grad
            (rank, inputs), wide = a.shape, torch.float64 in (a.dtype, b.dtype)
            if wide or not 0 < rank <= plans.MAX_RANK or max(inputs, b.size(0)) > plans.MAX_WIDTH:
                backend = "torch"
    dtype = library.autocast_dtype(input)
    group = Group(
        backend, projections[0].recipe, projections[0].inputs,
        input.dtype, dtype, working_dtype(matrices[0], dtype) if matrices else dtype,
        order, quantizations, [projections[i].lease for i in order], trained, dropouts, masks, scales,
        learns and input.requires_grad, weights_train, adapters_train,
    )  # fmt: skip
    return group, weights + biases + matrices


def forward(
    group: Group,
    input: Tensor,
    tensors: Sequence[Any],
    keeps_input: bool = True,
    needs_outputs: bool = True,
    cast: Cast | None = None,
    activation: Activation | None = None,
    keeps_outputs: bool = True,
) -> tuple[list[Tensor], list[Any]]:
    """Return the outputs, and the tensors that `Backward` needs.

    If `keeps_input` is False, the input is not saved, and the caller must pass it to backward again. If `needs_outputs`
    is False, no outputs are computed. If `cast` gives the input in FP8, only the leading shape of `input` is read.

    An `activation` is for a gate and an up projection, in that order and with no bias. If their matmul can apply it,
    its result is a third output, and the other two are None unless `keeps_outputs` is true.
    """
    count, recipe, adapters = len(group.order), group.recipe, _adapters(group, input, tensors)
    weights, biases = list(tensors[:count]), list(tensors[count : 2 * count])
    in_fp8: list[Any] = []
    outputs: Any = []
    if recipe is not None:
        outputs, in_fp8 = _forward_in_fp8(group, recipe, input, weights, biases, keeps_input, needs_outputs, cast)
    if not needs_outputs or (recipe is not None and not adapters.a):
        reduced = operators.reduce(input, adapters, group.adapter_dtype) if adapters.a else None
    elif recipe is not None:
        outputs, reduced = operators.added_to(group.backend, input, outputs, adapters, group.adapter_dtype)
    else:
        matrices = _matrices(group, weights, group.dtype)
        shifts = [None if x is None else x.to(group.dtype) for x in biases]
        operands = input, matrices, adapters, group.adapter_dtype
        found = activation and fused.gated_outputs(group.backend, *operands, activation, keeps_outputs)
        outputs, reduced = found or operators.forward(group.backend, input, matrices, shifts, *operands[2:])
        # As under autocast, the cast of a weight that trains is kept for backward.
        weights = [weights[i] if group.weight_dtypes[i] is None else matrices[i] for i in range(count)]
    reads_input = group.adapters_train or (group.weights_train and recipe is None)
    kept_weights = weights if recipe is None else [None] * count
    saved = [input if keeps_input and reads_input else None, reduced, *kept_weights, *tensors[count:], *adapters.kept]
    return [outputs[group.order.index(i)] for i in range(len(outputs[:count]))] + [*outputs[count:]], saved + in_fp8


def _forward_in_fp8(
    group: Group,
    recipe: Scaling,
    input: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    keeps_input: bool,
    needs_outputs: bool,
    cast: Cast | None,
) -> tuple[list[Tensor], list[Any]]:
    """Return the outputs, and the transposed operands of the input and of each weight, flattened."""
    rows, transposes = dense.as_rows(input), keeps_input and group.weights_train
    if cast is None:
        cast = recipe.operands(rows, needs_outputs, transposes) if needs_outputs or transposes else _NO_CAST
    outputs, saved = [], [*cast[1]]
    for weight, bias in zip(weights, biases, strict=True):
        wanted = needs_outputs, group.input_trains
        operand, transposed = recipe.operands(weight, *wanted, "weight") if any(wanted) else _NO_CAST
        saved += [*transposed]
        if needs_outputs:
            output = recipe.multiply(cast[0], operand, ProductShape(len(rows), len(weight), group.dtype, True), bias)
            # Detach the view, since autograd forbids changing in place a view that a Function returns.
            outputs.append(output.view(*input.shape[:-1], len(weight)).detach())
    return outputs, saved


_NO_CAST = Operand(None), Operand(None)


def draw_mask(like: Tensor, shape: Sequence[int], dropout: float) -> Tensor:
    return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout)


def _adapters(group: Group, input: Tensor, tensors: Sequence[Any]) -> Adapters:
    start, masks = 2 * len(group.order), zip(group.dropouts, group.masks, strict=True)
    kept = [draw_mask(input, input.shape, p) if p and mask is None else mask for p, mask in masks]
    return Adapters(list(tensors[start::2]), list(tensors[start + 1 :: 2]), kept, group.scales)


def _matrices(group: Group, weights: Sequence[Tensor], dequantized_as: torch.dtype | None) -> list[Tensor]:
    """Return the weights in the group's dtype. Like bitsandbytes, only forward dequantises straight to that dtype."""
    quantized = zip(group.quantizations, weights, strict=True)
    plain = [x if how is None else how.dequantize(x, dequantized_as) for how, x in quantized]
    dtype, pairs = group.dtype, zip(plain, group.leases, strict=True)
    return [x if x.dtype == dtype else x.to(dtype) if lease is None else lease.cast(dtype) for x, lease in pairs]


class Backward:
    """Backward in two steps: the constructor computes `d_input`, and `parameter_gradients` computes the rest.

    Between the two, an MLP recomputes its last projection's input, in the kernel that consumes `d_input`.
    """

    def __init__(
        self,
        group: Group,
        saved: Sequence[Any],
        grads: Sequence[Tensor],
        input_needs: bool,
        casts: Sequence[Cast] = (),
        gated: fused.Gated | None = None,
    ) -> None:
        """Compute `d_input`. If `casts` gives the outputs' gradients in FP8, only the shapes of `grads` are read.

        If the input came from a `gated` activation, the matmul may differentiate that too. It then sets `through_gate`,
        and not `d_input`.
        """
        count, adapted = len(group.order), len(group.scales)
        start, end = 2 + 2 * count, 2 + 2 * count + 2 * adapted
        masks = list(saved[end : end + adapted])
        adapters = Adapters(list(saved[start:end:2]), list(saved[start + 1 : end : 2]), masks, group.scales)
        self._group, self._saved, self._adapters = group, saved, adapters
        self._grads = [grads[i].contiguous() for i in group.order]
        self.d_input: Tensor | None = None
        #: The activation's result if that was asked for, and the gradients of the gate and of `up`.
        self.through_gate: tuple[Any, ...] | None = None
        if group.recipe is None:
            weights = _matrices(group, saved[2 : 2 + count], None) if input_needs else []
            operands = group.backend, saved[1], self._grads, weights, adapters
            if found := gated and fused.input_gradient(*operands, gated):
                self.through_gate, self._d_reduced = found
            else:
                self.d_input, self._d_reduced = operators.backward(*operands)
            return
        self._input_cast, *transposed = saved_operands(saved[end + adapted :])
        self._casts = list(casts) or [self._cast(group.recipe, i, input_needs) for i in range(count)]
        if input_needs:
            self.d_input = self._input_gradient_in_fp8(group.recipe, transposed)
        # Only the transposes are needed from here on.
        self._casts = [(Operand(None), cast[1]) for cast in self._casts]
        if adapted:
            self._d_reduced = operators.backward_added_to(group.backend, saved[1], self._grads, self.d_input, adapters)

    def _cast(self, recipe: Scaling, i: int, input_needs: bool) -> Cast:
        trains, rows = self._group.weight_dtypes[i] is not None, dense.as_rows(self._grads[i])
        return recipe.operands(rows, input_needs, trains, "gradient") if input_needs or trains else _NO_CAST

    def _input_gradient_in_fp8(self, recipe: Scaling, weights: list[Operand]) -> Tensor:
        leading, total = self._grads[0].shape[:-1], None
        for (grad, _), weight in zip(self._casts, weights, strict=True):
            share = recipe.multiply(
                grad, weight, ProductShape(leading.numel(), self._group.inputs, self._group.input_dtype)
            )
            total = share if total is None else total.add_(share)
        assert total is not None
        return total.view(*leading, self._group.inputs)

    def parameter_gradients(
        self, needs: Sequence[bool], input: Tensor | None = None, transposed: Operand | None = None
    ) -> list[Tensor | None]:
        """Return a gradient for each of the group's tensors. Pass the input here if forward did not save it."""
        group, grads, count = self._group, self._grads, len(self._grads)
        found: list[Tensor | None] = [None] * (2 * count)
        if group.recipe is not None and transposed is None and True in needs[:count]:
            kept = self._input_cast
            transposed = kept if input is None else group.recipe.operands(dense.as_rows(input), False, True)[1]
        input = self._saved[0] if input is None else input
        for i in range(count) if True in needs[: 2 * count] else ():
            grad, dtype = dense.as_rows(grads[i]), group.weight_dtypes[i]
            if needs[i] and dtype is not None:
                if (lease := group.leases[i]) is not None:
                    found[i] = lease.gradient(grad.T, dense.as_rows(input))
                elif group.recipe is None or transposed is None:
                    found[i] = dense.product(grad.T, dense.as_rows(input), dtype)
                else:
                    product = ProductShape(grad.shape[1], self._group.inputs, dtype)
                    found[i] = group.recipe.multiply(self._casts[i][1], transposed, product)
            if needs[count + i]:
                total = grad.sum(0, dtype=library.compute_dtype(grad.dtype))
                found[count + i] = total.to(self._saved[2 + count + i].dtype)
        wanted = list(needs[2 * count :])
        if True not in wanted:
            return found + [None] * len(wanted)
        assert self._d_reduced is not None
        sums = Sums(input, self._saved[1], self._d_reduced)
        results = iter(operators.gradients(group.backend, sums, grads, self._adapters, wanted))
        return found + [next(results) if need else None for need in wanted]


def refuse_second_order(*groups: Group) -> None:
    """Raise on double backward in FP8, where forward saves only casts that have no graph back to the inputs."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and any(x.recipe is not None for x in groups):
        raise RuntimeError("double backward through fp8_linear is unsupported, and so is create_graph=True")
