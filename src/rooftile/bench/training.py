"""Train a Hugging Face causal LM for a few steps, with its own loss or through rooftile."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.bench.timing import peak_memory, synchronize
from rooftile.ops.cross_entropy.linear import linear_cross_entropy

Loss = Callable[[Any, Tensor], Any]


class Training(NamedTuple):
    losses: list[float]
    tokens_per_s: float
    peak_bytes: int


def plain_loss(model: Any, tokens: Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def fused_loss(model: Any, tokens: Tensor) -> Any:
    """The backbone, then the fused head with whatever the model's config does to its logits."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    softcap = getattr(config, "final_logit_softcapping", None)
    return linear_cross_entropy(
        hidden[:, :-1], head.weight, tokens[:, 1:], linear_bias=head.bias, logit_scale=scale, softcap=softcap
    )


def train(
    model: Any, batches: Tensor, loss: Loss, learning_rate: float, dtype: torch.dtype, advance: Callable[[], object]
) -> Training:
    """An AdamW step on each of `batches` (steps, batch, length). A 16-bit `dtype` is applied by autocast."""
    device = batches.device
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    model.train()

    def step(tokens: Tensor) -> float:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            value = loss(model, tokens)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(value.detach())

    losses, seconds = [], []
    for tokens in batches:
        start = time.perf_counter()
        losses.append(step(tokens))
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        advance()
    # Memory gets a step of its own, since tracking it on the CPU is slow.
    held = [*model.parameters(), *model.buffers(), *(t for state in optimizer.state.values() for t in state.values())]
    peak = sum(t.nbytes for t in held) + peak_memory(lambda: step(batches[0]), device)
    return Training(losses, batches[0].numel() / statistics.median(seconds), peak)
