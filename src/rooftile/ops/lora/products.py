"""The products with the layers' own weights, any of which may be in FP8.

`scalings` has each weight's kind of scaling, or "" for one that is multiplied as it is.
"""

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.matmul.recipe import Operand, Product
from rooftile.ops.fp8.scaling import BY_NAME, scaling
from rooftile.runtime.backends import Backend


def outputs(
    backend: Backend, input: Tensor, weights: list[Tensor], biases: list[Tensor | None], scalings: list[str]
) -> list[Tensor]:
    found, quantized = [], {}
    for weight, bias, name in zip(weights, biases, scalings, strict=True):
        if not name:
            found.append(dense.linear(input, weight, bias))
            continue
        recipe, rows = scaling(BY_NAME[name], backend, input.device), dense.as_rows(input)
        if name not in quantized:
            quantized[name], _ = recipe.operands(rows, True, False)
        operand, _ = recipe.operands(weight, True, False, "weight")
        output = recipe.multiply(quantized[name], operand, Product(len(rows), len(weight), input.dtype, True), bias)
        # A Function's caller could not change a view in place.
        found.append(output.view(*input.shape[:-1], len(weight)).detach())
    return found


def input_gradient(backend: Backend, grads: list[Tensor], weights: list[Tensor], scalings: list[str]) -> Tensor:
    if not any(scalings):
        return dense.input_gradient(grads, weights)
    total, *others = (_input_gradient(backend, *layer) for layer in zip(grads, weights, scalings, strict=True))
    for other in others:
        total += other
    return total


def _input_gradient(backend: Backend, grad: Tensor, weight: Tensor, name: str) -> Tensor:
    if not name:
        return torch.matmul(grad, weight)
    recipe, rows, inputs = scaling(BY_NAME[name], backend, grad.device), dense.as_rows(grad), weight.shape[1]
    operand, _ = recipe.operands(rows, True, False, "gradient")
    product = recipe.multiply(operand, Operand(weight.T), Product(len(rows), inputs, grad.dtype))
    return product.view(*grad.shape[:-1], inputs)
