"""A job's model and its optimiser."""

from functools import partial

import torch
from torch import Tensor

from rooftile.bench.steps.batches import Batch
from rooftile.bench.steps.jobs import JOBS, new_model
from rooftile.bench.workload import Case
from rooftile.optim import AdamW


class Trainer:
    def __init__(self, case: Case, device: torch.device, ours: bool = False) -> None:
        """With `ours` the optimiser is rooftile's AdamW, which is set to round as PyTorch's does."""
        self.case, self.device = case, device
        self.model = new_model(case, device)
        kind = partial(AdamW, rounding="nearest") if ours else torch.optim.AdamW
        self.optimizer = kind([p for p in self.model.parameters() if p.requires_grad], 1e-5, fused=True)

    def loss(self, batch: Batch) -> Tensor:
        # PEFT keeps its adapters in fp32, and leaves it to autocast to narrow them.
        mixed = JOBS[self.case.variant].lora and self.case.dtype != "float32"
        with torch.autocast(self.device.type, self.case.torch_dtype, enabled=mixed):
            loss: Tensor = self.model(**batch.inputs, use_cache=False).loss
        return loss

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch: Batch) -> None:
        self.loss(batch).backward()
        self.update()
