"""A linear layer's three matmuls under any recipe, for an op's or a block's own autograd Function."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.matmul.recipe import Operand, Product, Recipe
from rooftile.runtime.library import compute_dtype


class Linear(NamedTuple):
    """What backward needs beside tensors. Inputs and their gradients are matrices."""

    recipe: Recipe
    inputs: int
    #: Those of the input, the weight and the bias, or None for one that needs no gradient.
    input_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    def forward(
        self, x: Operand, weight: Tensor, bias: Tensor | None, tokens: int, dtype: torch.dtype
    ) -> tuple[Tensor, Operand]:
        """The output, then the weight's transpose, if backward needs it."""
        w, w_t = self.recipe.operands(weight, True, self.input_dtype is not None, "weight")
        return self.recipe.multiply(x, w, Product(tokens, weight.shape[0], dtype, True), bias), w_t

    def transposed(self, weight: Tensor) -> Operand:
        """`forward`'s second result alone."""
        return self.recipe.operands(weight, False, True, "weight")[1]

    def upstream(self, grad: Tensor) -> tuple[Operand, Operand]:
        """The operands for `input_gradient` and for `weight_gradient`."""
        if self.input_dtype is None and self.weight_dtype is None:
            return Operand(None), Operand(None)
        return self.recipe.operands(grad, self.input_dtype is not None, self.weight_dtype is not None, "gradient")

    def input_gradient(self, g: Operand, w_t: Operand, tokens: int) -> Tensor | None:
        dtype = self.input_dtype
        return None if dtype is None else self.recipe.multiply(g, w_t, Product(tokens, self.inputs, dtype))

    def weight_gradient(self, g_t: Operand, x_t: Operand, outputs: int) -> Tensor | None:
        dtype = self.weight_dtype
        return None if dtype is None else self.recipe.multiply(g_t, x_t, Product(outputs, self.inputs, dtype))

    def bias_gradient(self, grad: Tensor) -> Tensor | None:
        return None if self.bias_dtype is None else grad.sum(0, dtype=compute_dtype(grad.dtype)).to(self.bias_dtype)
