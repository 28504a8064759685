"""The workload of each op."""

from rooftile.bench import attention, convolution, cross_entropy, divergence, fp8, lora, moe, neighborhood, rl, row_ops
from rooftile.bench.workload import OpWorkload

_FAMILIES = cross_entropy, rl, divergence, row_ops, convolution, fp8, attention, neighborhood, lora, moe
OP_WORKLOADS: dict[str, OpWorkload] = {op: x for family in _FAMILIES for op, x in family.WORKLOADS.items()}
