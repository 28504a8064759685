"""`lora_linear` in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def lora_linear(
    input: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float = 1.0, *, bias: Tensor | None = None
) -> Tensor:
    """Compute the layer as PEFT does under autocast."""
    update = F.linear(F.linear(input, lora_a.to(input.dtype)), lora_b.to(input.dtype))
    return F.linear(input, weight, bias) + update * scale
