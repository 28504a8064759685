"""Train a Hugging Face causal LM for a few steps, and the ways to speed one up."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.bench.timing import peak_memory, synchronize
from rooftile.bench.workload import Function, require
from rooftile.integrations.transformers.patching import PatchReport, patch

#: The keyword arguments of the model's call in one step.
Batch = dict[str, Tensor]


class Training(NamedTuple):
    losses: list[float]
    tokens_per_s: float
    peak_bytes: int


@contextmanager
def unchanged(model: Any) -> Iterator[None]:
    yield


@contextmanager
def patched(model: Any, compile_layers: bool = False, **options: Any) -> Iterator[PatchReport]:
    report = patch(model, **options)
    with compiled(model, loss=False) if compile_layers else unchanged(model):
        yield report


@contextmanager
def compiled(model: Any, dynamic: bool | None = False, loss: bool = True, mode: str | None = None) -> Iterator[None]:
    """Compile each layer and the loss, for the length of the block. The layers share one graph."""
    model = _without_peft(model)
    torch.compiler.reset()
    for module in model.modules():
        if type(module).__name__ in (model._no_split_modules or ()):
            module.compile(dynamic=dynamic, mode=mode)
    if loss:
        model.loss_function = torch.compile(model.loss_function, dynamic=dynamic, mode=mode)
    try:
        yield
    finally:
        # The compiler's caches may refer to the model.
        torch.compiler.reset()


def liger() -> Function:
    apply = require("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance

    @contextmanager
    def patched_by_liger(model: Any) -> Iterator[None]:
        model = _without_peft(model)
        # Liger also replaces names in the model's Python module, which must be restored for later runs.
        scope = vars(sys.modules[type(model).__module__])
        before = dict(scope)
        try:
            apply(model=model)
            yield
        finally:
            scope.update(before)

    return patched_by_liger


def with_lora(model: Any, **options: Any) -> Any:
    """Add adapters of rank 16 to every linear layer but the head."""
    peft = require("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", **options)
    return peft.get_peft_model(model, config)


def in_four_bits(model: Any, dtype: torch.dtype) -> Any:
    """Store every linear layer but the head as QLoRA does, in NF4 with double quantisation. Matmuls are in `dtype`."""
    bnb = require("bitsandbytes").nn
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is torch.nn.Linear and child is not model.get_output_embeddings():
                layer = bnb.Linear4bit(child.in_features, child.out_features, False, dtype, device="meta")
                # bitsandbytes quantises a weight when the weight is moved to a device.
                layer.weight = bnb.Params4bit(child.weight.data.to(dtype), quant_type="nf4").to(child.weight.device)
                layer.bias = child.bias
                setattr(module, name, layer)
    # PEFT recognises a 4-bit model by this attribute.
    model.is_loaded_in_4bit = True
    return model


def _without_peft(model: Any) -> Any:
    """Return the transformers model inside a PEFT model. Any adapters stay in its layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def held_bytes(model: Any, optimizer: torch.optim.Optimizer) -> int:
    held = [*model.parameters(), *model.buffers(), *(t for state in optimizer.state.values() for t in state.values())]
    return sum(t.nbytes for t in held)


def real_tokens(batch: Batch) -> int:
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def train(
    model: Any, batches: list[Batch], learning_rate: float, dtype: torch.dtype, advance: Callable[[], object]
) -> Training:
    """Take an AdamW step on each batch. A 16-bit `dtype` is applied by autocast."""
    device = batches[0]["input_ids"].device
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], learning_rate, fused=True)
    model.train()

    def step(batch: Batch) -> float:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            value = model(**batch, use_cache=False).loss
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(value.detach())

    losses, rates = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch))
        synchronize(device)
        seconds = time.perf_counter() - start
        rates.append(real_tokens(batch) / seconds)
        advance()
    # Memory gets a step of its own, since tracking it on the CPU is slow.
    largest = max(batches, key=lambda batch: batch["input_ids"].numel())
    peak = held_bytes(model, optimizer) + peak_memory(lambda: step(largest), device)
    return Training(losses, statistics.median(rates), peak)
