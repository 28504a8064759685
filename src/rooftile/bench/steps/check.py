"""Compare a sped-up model's loss and gradients with the plain model's."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.bench.steps.batches import Batch
from rooftile.bench.steps.jobs import JOBS, Shape, new_batch
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.workload import Case

# A fingerprint holds the loss and a sketch of the gradients of each kind of parameter, in the host's memory.
Fingerprint = dict[str, Tensor]


class Gap(NamedTuple):
    name: str
    error: float
    allowed: float


def forward_backward(trainer: Trainer, batch: Batch) -> Tensor:
    """Run the passes that are checked. Return the loss, and leave the gradients in the model.

    In a deep random model each layer magnifies the rounding errors of those before it, until two correct runs can
    differ by half. So the embeddings are scaled up to outweigh what the layers add, and each layer's error stays its
    own. They are also negated, or a tied head would give all its probability to the input token.
    """
    embedding = trainer.model.get_input_embeddings()
    with torch.no_grad():
        deviation = embedding(batch.inputs["input_ids"][-1]).float().std().item()
    gain = -4 * math.sqrt(Shape(*trainer.case.shape).layers) / deviation
    with embedding.register_forward_hook(lambda module, inputs, output: gain * output):
        loss = trainer.loss(batch)
    # fp16 needs a loss scale.
    loss.backward(torch.full_like(loss, 4096 if trainer.case.dtype == "float16" else 1))
    return loss.detach()


def fingerprint(trainer: Trainer, loss: Tensor) -> Fingerprint:
    """A gradient's sketch is each row's product with a few fixed random vectors, so every element counts."""
    sketches, generator = defaultdict(list), torch.Generator(trainer.device)
    for name, parameter in trainer.model.named_parameters():
        if (sketch := parameter.grad) is None:
            continue
        if sketch.dim() > 1:
            probes = torch.randn(sketch.shape[-1], 8, device=sketch.device, generator=generator.manual_seed(0))
            sketch = sketch @ probes.to(sketch.dtype)
        sketches[re.sub(r".*\.layers\.\d+\.", "", name)].append(sketch.flatten())
    return {"loss": loss.cpu()} | {f"gradient of {kind}": torch.cat(found).cpu() for kind, found in sketches.items()}


@lru_cache(maxsize=1)
def reference(case: Case, device: torch.device) -> Fingerprint:
    trainer = Trainer(case, device)
    batch = new_batch(case, Shape(*case.shape).length).to(device)
    return fingerprint(trainer, forward_backward(trainer, batch))


def worst_gap(case: Case, found: Fingerprint, expected: Fingerprint) -> Gap:
    """Return the relative error that is largest against its bound. A missing or NaN result's error is infinite."""
    gaps = []
    for name, exact in expected.items():
        error = math.inf
        if name in found and found[name].shape == exact.shape:
            difference = (found[name].float() - exact.float()).norm() / exact.float().norm().clamp_min(1e-30)
            error = difference.nan_to_num(math.inf, math.inf).item()
        gaps.append(Gap(name, error, min(_tolerance(case), 0.01) if name == "loss" else _tolerance(case)))
    return max(gaps, key=lambda gap: gap.error / gap.allowed)


def _tolerance(case: Case) -> float:
    job = JOBS[case.variant]
    if case.dtype == "float32" and not job.fp8:
        return 1e-3
    # FP8's rounding moves a gradient by about 13%. So does routing in 16 bits, where a near tie can go either way.
    return 0.3 if job.fp8 or job.architecture.has_experts else 0.1
