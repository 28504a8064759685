"""Neighborhood attention as a workload, and its peers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger
from rooftile.ops.neighborhood import reference
from rooftile.ops.neighborhood.op import neighborhood_attention
from rooftile.runtime.devices import default_device


def _inputs(case: Case, device: torch.device) -> Inputs:
    return {name: torch.randn(case.shape[:4], dtype=case.torch_dtype, device=device).requires_grad_() for name in "qkv"}


def _floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """The floor is the memory traffic, or for a wide window two matmuls in forward and five in backward."""
    once = inputs["q"].nbytes / ceilings.bytes_per_s
    matmul = 2 * inputs["q"].numel() * min(case.shape[2], case.shape[4]) / ceilings.flops_per_s
    return max(4 * once, 2 * matmul), max(12 * once, 7 * matmul)


def _within_reach(case: Case, query: Tensor, key: Tensor) -> Tensor:
    return (query - key).abs() <= case.shape[4] // 2


def _check_length(case: Case) -> None:
    if case.shape[2] > 16384:
        raise Unavailable("its memory grows with the square of the length")


def _masked(case: Case) -> Function:
    _check_length(case)
    positions = torch.arange(case.shape[2], device=default_device())
    mask = _within_reach(case, positions[:, None], positions)
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask)


def _flex(case: Case) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _within_reach(case, query, key)

    if default_device().type == "cpu":
        raise Unavailable("it needs a GPU")
    torch.compiler.reset()
    create: Any = create_block_mask if case.shape[2] <= 16384 else torch.compile(create_block_mask)
    mask = create(seen, None, None, case.shape[2], case.shape[2], default_device())
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=mask)


def _liger(case: Case) -> Function:
    function = liger("fused_neighborhood_attention", "LigerFusedNeighborhoodAttentionFunction", "triton")
    _check_length(case)
    return lambda q, k, v: function(q, k, v, case.shape[4], 1, None)


WORKLOADS = {
    "neighborhood_attention": OpWorkload(
        dims="BATCHxHEADSxLENGTHxCHANNELSxWINDOW",
        ranks=range(5, 6),
        variants=("plain",),
        cases=[(shape, "plain") for shape in ((4, 16, 4096, 64, 7), (4, 16, 4096, 64, 129), (1, 16, 65536, 64, 129))],
        cpu_shape=(1, 4, 512, 32, 7),
        inputs=_inputs,
        floors=_floors,
        reference=lambda case, inputs: partial(reference.neighborhood_attention, kernel_size=case.shape[4]),
        ours=lambda case: partial(neighborhood_attention, kernel_size=case.shape[4]),
        eager=_masked,
        peers={"flex-attention": _flex, "liger-triton": _liger},
    )
}
