"""`fp8_linear`: a linear layer whose matmuls are in FP8."""

from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.fp8.scaling import Fp8Recipe, checked, scaling
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.runtime import checks, library


def fp8_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: Fp8Recipe | str = "tensor"
) -> Tensor:
    """`F.linear` in FP8. By default each tensor has one scale, and only the incoming gradient is e5m2.

    Under autocast the result has autocast's dtype, and the operands go to FP8 straight from their own dtypes.
    """
    checks.tensor("input", input, min_dims=1)
    checks.tensor("weight", weight, device=input.device)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(f"weight must have shape (outputs, {input.shape[-1]}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, shape=weight.shape[:1], device=input.device)
    dtype = library.autocast_dtype(input)
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None and library.autocast_dtype(x) != dtype:
            checks.tensor(name, x, (dtype,))
    backend = dispatch.select("fp8_linear", input)
    in_fp8 = scaling(checked("recipe", recipe), backend, input.device, saves_weight=True)
    return project(input, [Projection(weight, bias, recipe=in_fp8)])[0]
