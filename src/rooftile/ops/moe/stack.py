"""A linear layer for each expert: its checked arguments, its product and its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops.moe.operands import Fp8, Product, SortedRows
from rooftile.ops.moe.operators import grouped_multiply, grouped_outer_products
from rooftile.ops.moe.packed import unpacked
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend
from rooftile.runtime.devices import has_grouped_matmul

Lora = tuple[Tensor, Tensor, float]
#: Sorted rows are indexed in 32 bits. This limit leaves room for each expert's partly filled last tile.
MAX_ROWS = 2**30


class Stack(NamedTuple):
    """Stacked expert weights, (experts, outputs, inputs). LoRA adds `b @ a` to them, without ever forming it."""

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None

    def transposed(self) -> "Stack":
        """Return the transposed layer, which maps the output's gradient to the input's."""
        if self.a is None or self.b is None:
            return Stack(self.weight.mT)
        return Stack(self.weight.mT, None, self.b.mT, self.a.mT)


def checked(prefix: str, input: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora | None = None) -> Stack:
    """Check one projection's arguments, and cast them to the input's autocast dtype. `prefix` begins their names."""
    dtype, device = library.autocast_dtype(input), input.device
    checks.tensor(f"{prefix}weight", weight, device=device)
    if weight.dim() != 3 or weight.shape[0] == 0:
        raise ValueError(f"{prefix}weight must have shape (experts, outputs, inputs), got {tuple(weight.shape)}")
    experts, outputs, inputs = weight.shape
    if bias is not None:
        checks.tensor(f"{prefix}bias", bias, shape=(experts, outputs), device=device)
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None and library.autocast_dtype(x) != dtype:
            raise TypeError(f"{prefix}{name} must have the input's dtype {input.dtype}, got {x.dtype}")
    stack = Stack(weight.to(dtype), None if bias is None else bias.to(dtype).contiguous())
    if lora is None:
        return stack
    if not isinstance(lora, tuple | list) or len(lora) != 3:
        raise TypeError(f"{prefix}lora must be (a, b, scale), got {type(lora).__name__}")
    a, b, scale = lora
    checks.tensor(f"{prefix}lora's a", a, device=device)
    if a.dim() != 3 or (a.shape[0], a.shape[2]) != (experts, inputs):
        raise ValueError(f"{prefix}lora's a must have shape ({experts}, rank, {inputs}), got {tuple(a.shape)}")
    checks.tensor(f"{prefix}lora's b", b, shape=(experts, outputs, a.shape[1]), device=device)
    a = (a * checks.number(f"{prefix}lora's scale", scale)).to(dtype)
    return Stack(stack.weight, stack.bias, a, b.to(dtype).contiguous())


def dequantized(product: Product) -> Product:
    """Dequantise a 4-bit weight for just one launch, so that no two dequantised weights are alive together."""
    return product._replace(weight=unpacked(product.weight))


class Groups(NamedTuple):
    """Each expert's range of sorted rows, and the back end that multiplies them."""

    backend: Backend
    starts: Tensor
    #: Whether the host knows that the first expert's rows start at row 0.
    from_top: bool = True
    fp8: Fp8 = ""

    def gathers_for_weights(self) -> bool:
        """Whether a weight's gradient needs a sorted copy of the rows, which other matmuls may then share."""
        return self.backend != "torch" and not self.fp8 and has_grouped_matmul(self.starts.device)

    def product(self, x: SortedRows, stack: Stack) -> Product:
        if stack.a is None or stack.b is None:
            return Product(x, stack.weight, stack.bias, fp8=self.fp8)
        return Product(x, stack.weight, stack.bias, self.multiply(Product(x, stack.a)), stack.b.contiguous(), self.fp8)

    def multiply(
        self, product: Product, places: Tensor | None = None, dtype: torch.dtype | None = None, zeroed: bool = False
    ) -> Tensor:
        product = dequantized(product)
        return grouped_multiply(self.backend, self.starts, product, places, dtype or product.weight.dtype, zeroed)

    def gradients(
        self,
        stack: Stack,
        x: SortedRows | None,
        backward: Product,
        needs: Sequence[bool],
        scales: SortedRows | None = None,
    ) -> list[Tensor | None]:
        """Return the gradients of the weight, the bias, A and B.

        `backward` is the product of the transposed weights with the output's gradient. `scales` is a column that
        multiplies each row's bias. Without `x`, only the bias can get a gradient.
        """
        grad, d_weight, d_bias, d_a, d_b = backward.x, None, None, None, None
        if x is not None and needs[0]:
            # Compute the gradient in the weight's own layout, or autograd would copy it.
            transposed = stack.weight.stride(1) < stack.weight.stride(2)
            d_weight = self._sum(x, grad).mT if transposed else self._sum(grad, x)
        if needs[1]:
            ones = SortedRows(grad.data.new_ones(1, 1).expand(grad.height, 1)) if scales is None else scales
            d_bias = self._sum(grad, ones).squeeze(2)
        if x is not None and backward.reduced is not None and needs[2]:
            d_a = self._sum(SortedRows(backward.reduced), x)
        if x is not None and stack.a is not None and needs[3]:
            d_b = self._sum(grad, SortedRows(self.multiply(Product(x, stack.a))))
        return [d_weight, d_bias, d_a, d_b]

    def _sum(self, left: SortedRows, right: SortedRows) -> Tensor:
        return grouped_outer_products(self.backend, self.starts, left, right, self.from_top)
