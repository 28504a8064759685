"""`lora_linear`."""

from torch import Tensor

from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora import adapter
from rooftile.runtime import checks, library


def lora_linear(
    input: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float = 1.0,
    *,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Return `input @ weight.T + scale * (input @ lora_a.T) @ lora_b.T + bias`. Autocast acts as on `F.linear`.

    Args:
        input: (..., inputs).
        weight: (outputs, inputs).
        lora_a, lora_b: (rank, inputs) and (outputs, rank). They may be fp32 beside a 16-bit weight: they are then
            rounded for the matmuls, and their gradients are not.
        dropout: The share of the input that the adapter does not see.
    """
    checks.tensor("input", input, min_dims=1)
    checks.tensor("weight", weight, device=input.device)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(f"weight must have shape (outputs, {input.shape[-1]}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, shape=weight.shape[:1], device=input.device)
    for name, x in ("weight", weight), ("bias", bias):
        if x is not None and library.autocast_dtype(x) != library.autocast_dtype(input):
            raise TypeError(f"{name} must have the input's dtype {input.dtype}, got {x.dtype}")
    low_rank = adapter.checked(adapter.Adapter(lora_a, lora_b, scale, dropout), weight)
    return project(input, [Projection(weight, bias, low_rank)])[0]
