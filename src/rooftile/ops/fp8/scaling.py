"""`Fp8Recipe`, and the matmuls that it stands for."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rooftile.matmul import dense, scaled
from rooftile.matmul.recipe import Operand, ProductShape, Role
from rooftile.ops.fp8.launches import Cast
from rooftile.ops.fp8.op import checked_format, is_atomic, quantize, quantize_rows
from rooftile.runtime import checks
from rooftile.runtime.backends import Backend


@dataclass(frozen=True)
class Fp8Recipe:
    """How linear layers are trained in FP8."""

    #: One scale for each operand, or one for each of its rows along a matmul's sum.
    scaling: Literal["tensor", "row"] = "tensor"
    #: With "bf16", the weight gradient's matmul is not in FP8, and the input is saved in 16 bits for it.
    weight_gradient: Literal["fp8", "bf16"] = "fp8"
    #: Whether `patch` runs the model's head in FP8 too.
    head: bool = False

    def __post_init__(self) -> None:
        checks.one_of("scaling", self.scaling, ("tensor", "row"))
        checks.one_of("weight_gradient", self.weight_gradient, ("fp8", "bf16"))
        checks.one_of("head", self.head, (False, True))


DEFAULT = Fp8Recipe()
BY_NAME = {"tensor": DEFAULT, "row": Fp8Recipe("row")}


def checked(name: str, recipe: object) -> Fp8Recipe:
    if isinstance(recipe, Fp8Recipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in BY_NAME:
        raise ValueError(f"{name} must be 'tensor', 'row' or an Fp8Recipe, got {recipe!r}")
    return BY_NAME[recipe]


class Scaling(NamedTuple):
    """The casts and matmuls that carry out an `Fp8Recipe` on one device."""

    backend: Backend
    cast: Cast
    gradient_cast: Cast
    by_row: bool
    dense_weight_gradient: bool
    #: If False, backward casts the weight again. That saves a byte per weight, which FSDP2 could not shard.
    saves_weight: bool

    def operands(
        self, x: Tensor, plain: bool, transposed: bool, role: Role = "input", amax: Tensor | None = None
    ) -> tuple[Operand, Operand]:
        """Cast a matrix, its transpose or both. Under per-tensor scaling, a given `amax` sets the scale."""
        cast = self.gradient_cast if role == "gradient" else self.cast
        if not transposed or (self.saves_weight if role == "weight" else not self.dense_weight_gradient):
            return self._quantized(x, cast, plain, transposed, amax)
        operand = self._quantized(x, cast, True, False, amax)[0] if plain else Operand(None)
        return operand, Operand(x.T, amax=operand.amax) if role == "weight" else Operand(x.bfloat16().T)

    def multiply(self, a: Operand, b: Operand, product: ProductShape, bias: Tensor | None = None) -> Tensor:
        assert a.data is not None and b.data is not None
        if a.scale is None:
            return dense.product(a.data, b.data.T, product.dtype)
        if b.data.itemsize > 1:
            _, b = self._quantized(b.data.T, self.cast, False, True, b.amax)
        return scaled.multiply(a, b, product, bias)

    def _quantized(
        self, x: Tensor, cast: Cast, plain: bool, transposed: bool, amax: Tensor | None = None
    ) -> tuple[Operand, Operand]:
        if self.by_row:
            rows = quantize_rows(self.backend, x, cast, [plain, transposed])
            return Operand(rows.data, rows.scale_inv), Operand(rows.transposed, rows.transposed_scale_inv)
        out = quantize(self.backend, x, amax, cast, [plain, transposed])
        return Operand(out.data, out.scale_inv, out.amax), Operand(out.transposed, out.scale_inv)


def scaling(recipe: Fp8Recipe, backend: Backend, device: torch.device, saves_weight: bool = False) -> Scaling:
    by_row, atomic = recipe.scaling == "row", is_atomic(None)
    # A row's own scale leaves a gradient no need for e5m2's range.
    formats = [checked_format(device, None, wide_range) for wide_range in (False, not by_row)]
    cast, gradient_cast = [Cast(dtype, atomic, multiple=scaled.MULTIPLE, keeps_inf=True) for dtype in formats]
    return Scaling(backend, cast, gradient_cast, by_row, recipe.weight_gradient == "bf16", saves_weight)
