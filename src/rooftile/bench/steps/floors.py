"""The least matmul work of a step. Padding, repeats, ignored labels, masked keys and unchosen experts need none."""

from typing import NamedTuple

from rooftile.bench.steps.batches import IGNORED, Batch
from rooftile.bench.steps.jobs import JOBS
from rooftile.bench.steps.trainer import Trainer


class Flops(NamedTuple):
    forward: float
    step: float


def flops(trainer: Trainer, batch: Batch) -> Flops:
    """Count the operations of forward and of a whole step. An FP8 operation counts as half of one."""
    config, head = trainer.model.config, trainer.model.get_output_embeddings().weight
    recipe = JOBS[trainer.case.variant].fp8
    of_head = head.numel() / (2 if recipe and recipe.head else 1)
    # Each entry has a matmul's multiplications, and whether its backward takes two such matmuls or only one.
    matmuls: list[tuple[float, bool]] = [(int((batch.inputs["labels"] != IGNORED).sum()) * of_head, head.requires_grad)]
    repeats = len(batch.documents) - 1
    tokens = sum(batch.documents) - repeats * batch.common
    for name, weight in trainer.model.named_parameters():
        if ".layers." in name and weight.dim() > 1 and not name.endswith("bias"):
            share = config.num_experts_per_tok / len(weight) if weight.dim() == 3 else 1
            share /= 2 if recipe else 1
            # A 4-bit weight has the shape of its bytes, and its `quant_state` has the real shape.
            size = getattr(weight, "quant_state", weight).shape.numel()
            matmuls.append((tokens * size * share, weight.requires_grad))
    for kind in getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers:
        window = config.sliding_window if kind == "sliding_attention" else batch.length
        pairs = sum(_causal_pairs(length) - _causal_pairs(length - window) for length in batch.documents)
        pairs -= repeats * (_causal_pairs(batch.common) - _causal_pairs(batch.common - window))
        matmuls.append((2 * pairs * config.num_attention_heads * config.head_dim, True))
    return Flops(2 * sum(work for work, _ in matmuls), 2 * sum(work * (2 + trains) for work, trains in matmuls))


def _causal_pairs(length: int) -> int:
    return max(0, length) * (length + 1) // 2
