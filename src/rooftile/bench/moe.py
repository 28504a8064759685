"""`moe` and `grouped_linear` as workloads."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger, require_fp8
from rooftile.ops.moe import activation, reference
from rooftile.ops.moe.activation import ExpertActivation, Gating
from rooftile.ops.moe.linear import grouped_linear
from rooftile.ops.moe.op import moe

_GPT_OSS = ExpertActivation(alpha=1.702, limit=7.0, up_offset=1.0)
_FP8_VARIANTS = "fp8", "gpt-oss-fp8"


def _is_gpt_oss(case: Case) -> bool:
    return case.variant.startswith("gpt-oss")


def _stack(case: Case, device: torch.device, experts: int, outputs: int, inputs: int) -> Tensor:
    weight: Tensor = (torch.randn(experts, outputs, inputs, device=device) / inputs**0.5).to(case.torch_dtype)
    return (weight.mT.contiguous().mT if _is_gpt_oss(case) else weight).requires_grad_()


def _routed(case: Case, device: torch.device) -> Inputs:
    """Return the inputs of `moe`. In the skewed variant, the nth expert is drawn in proportion to 1 / n."""
    (tokens, hidden, inner, experts, chosen), dtype = case.shape, case.torch_dtype
    odds = torch.arange(1.0, experts + 1, device=device) ** -(case.variant == "skewed")
    inputs = {
        "input": torch.randn(tokens, hidden, device=device).to(dtype).requires_grad_(),
        "expert_ids": odds[torch.randperm(experts, device=device)].expand(tokens, -1).multinomial(chosen),
        "expert_weights": torch.randn(tokens, chosen, device=device).softmax(1).to(dtype).requires_grad_(),
        "gate_up_weight": _stack(case, device, experts, 2 * inner, hidden),
        "down_weight": _stack(case, device, experts, hidden, inner),
    }
    widths = {"gate_up_bias": 2 * inner, "down_bias": hidden} if _is_gpt_oss(case) else {}
    return inputs | {k: torch.randn(experts, n, device=device).to(dtype).requires_grad_() for k, n in widths.items()}


def _options(case: Case) -> dict[str, Any]:
    return {"activation": _GPT_OSS, "interleaved": True} if _is_gpt_oss(case) else {}


def _ours(case: Case) -> Function:
    if case.variant in _FP8_VARIANTS:
        require_fp8()
    return partial(moe, fp8=case.variant in _FP8_VARIANTS, **_options(case))


def _takes(case: Case, provider: str) -> bool:
    """No peer has experts in FP8, so an FP8 case is compared with our own kernels in the case's dtype."""
    if case.variant in _FP8_VARIANTS:
        return provider.startswith("rooftile-triton")
    return not provider.endswith("-unquantized")


def _moe_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """In FP8, forward and the input's gradient run at twice the measured rate, and the weights' gradients do not."""
    tokens, hidden, inner, _, chosen = case.shape
    forward = 6 * tokens * chosen * hidden * inner / ceilings.flops_per_s
    return (forward / 2, 2 * forward) if case.variant in _FP8_VARIANTS else (forward, 3 * forward)


def _with_grouped_mm(case: Case) -> Function:
    """Return a layer of experts that sorts its tokens and multiplies them with PyTorch's grouped matmul."""
    gated = partial(activation.apply, gating=Gating(_GPT_OSS, True)) if _is_gpt_oss(case) else _swiglu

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
    if _is_gpt_oss(case):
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


_QWEN_SHAPE, _GPT_OSS_SHAPE = (8192, 2048, 768, 128, 8), (4096, 2880, 2880, 32, 4)
_MIXTRAL_SHAPE = 2048, 4096, 14336, 8, 2
# Those shapes give each expert 512 tokens. Cases with up to four times as many show where FP8 starts to gain.
_FP8_CASES = [
    ((times * tokens, *sizes), variant)
    for (tokens, *sizes), variant in [(_QWEN_SHAPE, "fp8"), (_GPT_OSS_SHAPE, "gpt-oss-fp8"), (_MIXTRAL_SHAPE, "fp8")]
    for times in (1, 2, 4)
]
WORKLOADS = {
    "moe": OpWorkload(
        dims="TOKENSxHIDDENxINNERxEXPERTSxCHOSEN",
        ranks=range(5, 6),
        variants=("plain", "skewed", "gpt-oss", *_FP8_VARIANTS),
        cases=[(_QWEN_SHAPE, "plain"), (_QWEN_SHAPE, "skewed"), (_GPT_OSS_SHAPE, "gpt-oss"), *_FP8_CASES],
        cpu_shape=(64, 64, 32, 4, 2),
        inputs=_routed,
        floors=_moe_floors,
        reference=lambda case, inputs: partial(reference.moe, **_options(case)),
        ours=_ours,
        modes={"unquantized": {"fp8": False}},
        eager=_with_grouped_mm,
        peers={"liger-triton": _liger},
        takes=_takes,
        whole=True,
        # The reference is unrounded. After several FP8 matmuls a gradient is 7% off it, or more in a tiny case.
        tolerances=dict.fromkeys(_FP8_VARIANTS, 0.15),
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
