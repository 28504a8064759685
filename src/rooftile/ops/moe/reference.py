"""The formulas, in plain differentiable PyTorch. They wait for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.moe import activation as activations
from rooftile.ops.moe.stack import Lora
from rooftile.runtime.layout import matrix


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, *, bias: Tensor | None = None) -> Tensor:
    before, *groups, after = matrix(input).tensor_split([0, *offsets.tolist()][-1 - len(weight) :])
    biases = [None] * len(weight) if bias is None else bias.unbind()
    results = torch.cat([F.linear(*operands) for operands in zip(groups, weight.unbind(), biases, strict=True)])
    return F.pad(results, (0, 0, len(before), len(after))).view(*input.shape[:-1], weight.shape[1])


def moe(
    input: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | activations.ExpertActivation = "swiglu",
    interleaved: bool = False,
    gate_up_lora: Lora | None = None,
    down_lora: Lora | None = None,
) -> Tensor:
    ids, slots = expert_ids.long().flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(len(down_weight), device=ids.device), right=True)
    x = matrix(input).repeat_interleave(expert_ids.shape[-1], 0)[slots]
    x = grouped_linear(x, _merged(gate_up_weight, gate_up_lora), ends, bias=gate_up_bias)
    x = activations.apply(x, activations.checked(activation, interleaved))
    x = grouped_linear(x, _merged(down_weight, down_lora), ends, bias=down_bias)
    by_slot = x[slots.argsort()].view(*expert_ids.shape, input.shape[-1])
    scales = expert_weights.where(expert_ids.long() < len(down_weight), 0)
    return (by_slot * scales[..., None]).sum(-2).to(input.dtype)


def _merged(weight: Tensor, lora: Lora | None) -> Tensor:
    """Return the weight with the adapter merged into it, which is how PEFT adapts experts."""
    if lora is None:
        return weight
    a, b, scale = lora
    return torch.baddbmm(weight, b.to(weight.dtype), a.to(weight.dtype), alpha=scale)
