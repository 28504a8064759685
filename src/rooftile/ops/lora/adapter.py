"""A low-rank adapter's checked arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime import checks


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scale * dropout(input) @ a.T @ b.T` to a linear layer's output."""

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout: float = 0.0


def checked(adapter: Adapter, weight: Tensor) -> Adapter:
    (a, b, scale, dropout), (outputs, inputs) = adapter, weight.shape
    checks.tensor("lora_a", a, device=weight.device)
    if a.dim() != 2 or a.shape[1] != inputs:
        raise ValueError(f"lora_a must have shape (rank, {inputs}), got {tuple(a.shape)}")
    checks.tensor("lora_b", b, shape=(outputs, a.shape[0]), device=weight.device)
    return Adapter(a, b, checks.number("scale", scale), checks.number("dropout", dropout, 0, 1))


def working_dtype(a: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of an adapter's matmuls, for a layer that computes in `dtype`.

    That is `dtype`, except for fp16 without autocast, which is promoted with A's dtype. No loss scaling can be expected
    there, so the gradient that passes through a small B would underflow.
    """
    unscaled = dtype == torch.float16 and not (a.is_meta or torch.is_autocast_enabled(a.device.type))
    return torch.promote_types(a.dtype, dtype) if unscaled else dtype
