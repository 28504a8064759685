"""`lora_linear` as a workload: a frozen layer with an fp32 adapter, as PEFT makes it."""

from functools import partial

import torch

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Inputs, OpWorkload
from rooftile.ops.lora import reference
from rooftile.ops.lora.op import lora_linear

_SCALE = 2.0


def _inputs(case: Case, device: torch.device) -> Inputs:
    tokens, inputs, outputs, rank = case.shape
    random = partial(torch.randn, device=device)
    return {
        "input": random(tokens, inputs).to(case.torch_dtype).requires_grad_(),
        "weight": (random(outputs, inputs) / inputs**0.5).to(case.torch_dtype),
        "lora_a": (random(rank, inputs) / inputs**0.5).requires_grad_(),
        "lora_b": (random(outputs, rank) / 10).requires_grad_(),
    }


def _floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """The floors count only the frozen weight's matmuls: one in forward and one in backward."""
    matmul = 2 * case.shape[0] * inputs["weight"].numel() / ceilings.flops_per_s
    return matmul, 2 * matmul


WORKLOADS = {
    "lora_linear": OpWorkload(
        dims="TOKENSxINPUTSxOUTPUTSxRANK",
        ranks=range(4, 5),
        variants=("plain",),
        cases=[((4096, 4096, 12288, 16), "plain"), ((4096, 4096, 12288, 64), "plain")],
        cpu_shape=(256, 128, 256, 16),
        inputs=_inputs,
        floors=_floors,
        reference=lambda case, inputs: partial(reference.lora_linear, scale=_SCALE),
        ours=lambda case: partial(lora_linear, scale=_SCALE),
        eager=lambda case: partial(reference.lora_linear, scale=_SCALE),
        peers={},
        shared=("weight", "lora_a", "lora_b"),
    )
}
