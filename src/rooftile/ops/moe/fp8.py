"""Quantises the operands of the experts' matmuls to FP8.

Each row gets its own scale, since rows that belong to no expert may hold anything and would spoil a shared one.
"""

from typing import NamedTuple

from torch import Tensor

from rooftile.matmul.scaled import MULTIPLE
from rooftile.ops.fp8.launches import Cast
from rooftile.ops.fp8.op import checked_format, quantize_rows
from rooftile.ops.moe.operands import Product
from rooftile.runtime.backends import Backend

#: An expert's matmuls grow with its rows, but the casts of its weights do not. FP8 pays off from this many rows on.
FEWEST_ROWS = 1024
#: A row's matmuls grow with inputs * outputs, and its casts with inputs + outputs. FP8 pays off when the ratio of the
#: two exceeds this: it does at Mixtral's ratio, which is just above, and not at GPT-OSS's 1440.
BREAK_EVEN = 3000


class Scales(NamedTuple):
    """The factors that turn the FP8 values back into real ones."""

    #: One scale for each row of `x.data`.
    x: Tensor
    #: (experts, outputs).
    weight: Tensor


def is_large_enough(hidden: int, inner: int) -> bool:
    return hidden * inner > BREAK_EVEN * (hidden + inner) and not (hidden % MULTIPLE or inner % MULTIPLE)


def quantized(backend: Backend, product: Product) -> tuple[Product, Scales]:
    """Return the product with its operands in FP8, and their scales.

    FP8 matmuls need the summed dimension to be contiguous, so a weight that is stored the other way is transposed.
    """
    weight, (experts, outputs, inputs) = product.weight, product.weight.shape
    cast = Cast(checked_format(weight.device, None), atomic=False, keeps_inf=True)
    x, x_scales, _, _ = quantize_rows(backend, product.x.data, cast, [True, False])
    if weight.stride(1) < weight.stride(2):
        _, _, data, scales = quantize_rows(backend, weight.mT.flatten(0, 1), cast, [False, True])
        assert data is not None and scales is not None
        data, scales = data.view(outputs, experts, inputs).transpose(0, 1), scales.expand(experts, outputs)
    else:
        data, scales, _, _ = quantize_rows(backend, weight.flatten(0, 1), cast, [True, False])
        assert data is not None and scales is not None
        data, scales = data.view(weight.shape), scales.view(experts, outputs)
    assert x is not None and x_scales is not None
    return product._replace(x=product.x._replace(data=x), weight=data), Scales(x_scales, scales)
