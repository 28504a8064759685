"""The head's three matmuls in FP8."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.matmul.recipe import Operand, ProductShape
from rooftile.ops import dispatch
from rooftile.ops.fp8.launches import Cast
from rooftile.ops.fp8.op import amax, checked_format
from rooftile.ops.fp8.scaling import Fp8Recipe, scaling

#: Backward takes this many classes at a time, so that its casts and products stay small beside the logits.
CLASSES_AT_ONCE = 16384
#: A gradient of the logits that is never held in 16 bits. Given some classes, a cast and two flags, it returns their
#: gradient in FP8 if the first flag is set, and its transpose if the second is.
GradientCaster = Callable[[slice, Cast, list[bool]], tuple[Operand, Operand]]


class Fp8Matmuls:
    """Multiply the chunks of one pass by a weight, which is cast once for all of them."""

    def __init__(self, recipe: Fp8Recipe, input: Tensor, kept: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        usual = scaling(recipe, dispatch.select("fp8_linear", input), input.device, saves_weight=True)
        # A row of the logits' gradient holds the label's entry, near 1, and probabilities that are millions of times
        # smaller. e4m3 would round those to zero under any scale, while e5m2 keeps them down to about 1e-10.
        wide = usual.gradient_cast._replace(dtype=checked_format(input.device, None, wide_range=True))
        self._scaling, self._weight, self._bias = usual._replace(gradient_cast=wide), weight, bias
        # All chunks share the input's scale, so that a token's logits do not depend on how the tokens are cut.
        self._input_amax = None if usual.by_row else amax(input.where(kept[:, None], 0))
        self._parts = [slice(first, first + CLASSES_AT_ONCE) for first in range(0, len(weight), CLASSES_AT_ONCE)]

    def logits(self, hidden: Tensor) -> Tensor:
        operand, _ = self._scaling.operands(hidden, True, False, amax=self._input_amax)
        assert self._weight_operand.data is not None
        # The padded product is sliced, and not copied, where 16 does not divide the number of classes.
        classes, padded = len(self._weight), len(self._weight_operand.data)
        bias = None if self._bias is None else F.pad(self._bias, (0, padded - classes))
        shape = ProductShape(len(hidden), padded, hidden.dtype, forward=True)
        return self._scaling.multiply(operand, self._weight_operand, shape, bias)[:, :classes]

    def backward(
        self,
        grad: Tensor | GradientCaster,
        hidden: Tensor,
        d_hidden: Tensor | None,
        d_weight: Tensor | None,
        adds: bool,
    ) -> None:
        """Write the chunk's input gradient, and write or add its share of the weight's gradient."""
        (tokens, width), needs = hidden.shape, (d_hidden is not None, d_weight is not None)
        if not any(needs):
            return
        total = None if d_hidden is None else torch.zeros_like(d_hidden, dtype=torch.float32)
        transposed = self._scaling.operands(hidden, False, True, amax=self._input_amax)[1] if needs[1] else None
        for number, part in enumerate(self._parts):
            if isinstance(grad, Tensor):
                by_token, by_class = self._scaling.operands(grad[:, part], *needs, role="gradient")
            else:
                by_token, by_class = grad(part, self._scaling.gradient_cast, list(needs))
            if total is not None:
                shape = ProductShape(tokens, width, total.dtype)
                total += self._scaling.multiply(by_token, self._transposed_weights[number], shape)
            if d_weight is not None and transposed is not None:
                rows = d_weight[part]
                product = self._scaling.multiply(by_class, transposed, ProductShape(len(rows), width, rows.dtype))
                (rows.add_ if adds else rows.copy_)(product)
        if d_hidden is not None and total is not None:
            d_hidden.copy_(total)

    @cached_property
    def _weight_operand(self) -> Operand:
        return self._scaling.operands(self._weight, True, False, "weight")[0]

    @cached_property
    def _transposed_weights(self) -> list[Operand]:
        known = self._weight_operand.amax
        return [self._scaling.operands(self._weight[part], False, True, "weight", known)[1] for part in self._parts]
