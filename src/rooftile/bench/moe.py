"""`moe` and `grouped_linear` as workloads."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger
from rooftile.ops.moe import activation, reference
from rooftile.ops.moe.activation import ExpertActivation, Gating
from rooftile.ops.moe.linear import grouped_linear
from rooftile.ops.moe.op import moe

_GPT_OSS = ExpertActivation(alpha=1.702, limit=7.0, up_offset=1.0)


def _stack(case: Case, device: torch.device, experts: int, outputs: int, inputs: int) -> Tensor:
    weight: Tensor = (torch.randn(experts, outputs, inputs, device=device) / inputs**0.5).to(case.torch_dtype)
    return (weight.mT.contiguous().mT if case.variant == "gpt-oss" else weight).requires_grad_()


def _routed(case: Case, device: torch.device) -> Inputs:
    """When skewed, the nth expert is drawn in proportion to 1 / n."""
    (tokens, hidden, inner, experts, chosen), dtype = case.shape, case.torch_dtype
    odds = torch.arange(1.0, experts + 1, device=device) ** -(case.variant == "skewed")
    inputs = {
        "input": torch.randn(tokens, hidden, device=device).to(dtype).requires_grad_(),
        "expert_ids": odds[torch.randperm(experts, device=device)].expand(tokens, -1).multinomial(chosen),
        "expert_weights": torch.randn(tokens, chosen, device=device).softmax(1).to(dtype).requires_grad_(),
        "gate_up_weight": _stack(case, device, experts, 2 * inner, hidden),
        "down_weight": _stack(case, device, experts, hidden, inner),
    }
    widths = {"gate_up_bias": 2 * inner, "down_bias": hidden} if case.variant == "gpt-oss" else {}
    return inputs | {k: torch.randn(experts, n, device=device).to(dtype).requires_grad_() for k, n in widths.items()}


def _options(case: Case) -> dict[str, Any]:
    return {"activation": _GPT_OSS, "interleaved": True} if case.variant == "gpt-oss" else {}


def _moe_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    tokens, hidden, inner, _, chosen = case.shape
    forward = 6 * tokens * chosen * hidden * inner / ceilings.flops_per_s
    return forward, 3 * forward


def _with_grouped_mm(case: Case) -> Function:
    """Sorted, gathered and multiplied by PyTorch's grouped matmul."""
    gated = partial(activation.apply, gating=Gating(_GPT_OSS, True)) if case.variant == "gpt-oss" else _swiglu

    def layer(input: Tensor, expert_ids: Tensor, expert_weights: Tensor, **stacks: Tensor) -> Tensor:
        ids, slots = expert_ids.flatten().sort()
        ends = torch.searchsorted(ids, torch.arange(case.shape[3], device=ids.device), right=True, out_int32=True)

        def project(x: Tensor, name: str) -> Tensor:
            y = F.grouped_mm(x, stacks[f"{name}_weight"].mT, offs=ends)
            return y + stacks[f"{name}_bias"][ids] if f"{name}_bias" in stacks else y

        y = project(gated(project(input[slots // case.shape[4]], "gate_up")), "down")
        by_slot = torch.empty_like(y).index_copy(0, slots, y).view(*expert_ids.shape, -1)
        return (by_slot * expert_weights[..., None]).sum(1)

    return layer


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate) * up


def _liger(case: Case) -> Function:
    function = liger("fused_moe", "LigerFusedMoEFunction", "triton")
    if case.variant == "gpt-oss":
        raise Unavailable("it has no biases or clamps")
    return lambda input, expert_ids, expert_weights, gate_up_weight, down_weight: function(
        input, gate_up_weight, down_weight, expert_ids.int(), expert_weights
    )


def _grouped(case: Case, device: torch.device) -> Inputs:
    rows, inputs, outputs, groups = case.shape
    return {
        "input": torch.randn(rows, inputs, device=device).to(case.torch_dtype).requires_grad_(),
        "weight": _stack(case, device, groups, outputs, inputs),
        "offsets": torch.randint(groups, (rows,)).bincount(minlength=groups).cumsum(0).int().to(device),
    }


def _grouped_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    forward = 2 * inputs["input"].numel() * case.shape[2] / ceilings.flops_per_s
    return forward, 3 * forward


_QWEN = 8192, 2048, 768, 128, 8
WORKLOADS = {
    "moe": OpWorkload(
        dims="TOKENSxHIDDENxINNERxEXPERTSxCHOSEN",
        ranks=range(5, 6),
        variants=("plain", "skewed", "gpt-oss"),
        cases=[(_QWEN, "plain"), (_QWEN, "skewed"), ((4096, 2880, 2880, 32, 4), "gpt-oss")],
        cpu_shape=(64, 64, 32, 4, 2),
        inputs=_routed,
        floors=_moe_floors,
        reference=lambda case, inputs: partial(reference.moe, **_options(case)),
        ours=lambda case: partial(moe, **_options(case)),
        eager=_with_grouped_mm,
        peers={"liger-triton": _liger},
        whole=True,
    ),
    "grouped_linear": OpWorkload(
        dims="ROWSxINPUTSxOUTPUTSxGROUPS",
        ranks=range(4, 5),
        variants=("plain",),
        cases=[((65536, 2048, 1536, 128), "plain")],
        cpu_shape=(128, 64, 32, 4),
        inputs=_grouped,
        floors=_grouped_floors,
        reference=lambda case, inputs: reference.grouped_linear,
        ours=lambda case: grouped_linear,
        eager=lambda case: lambda input, weight, offsets: F.grouped_mm(input, weight.mT, offs=offsets),
        peers={},
        whole=True,
    ),
}
