"""A Llama's whole training step. Its providers are ways to speed a model up, and its floor is the matmul work."""

from collections.abc import Callable
from typing import Any

import torch

from rooftile.bench import timing, training
from rooftile.bench.results import Measurement, Timing
from rooftile.bench.workload import Case, Function, Workload, require


def _model(case: Case, device: torch.device) -> Any:
    """With the default shape, Llama-3.2-1B's."""
    transformers, (_, length, hidden, layers, classes) = require("transformers"), case.shape
    heads = max(1, hidden // 64)
    config = transformers.LlamaConfig(
        vocab_size=classes,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
        max_position_embeddings=length,
        tie_word_embeddings=True,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=case.torch_dtype).train()


def _measure(
    case: Case, provider: str, speed_up: Function, device: torch.device, ceilings: timing.Ceilings, seconds: float
) -> Measurement:
    """It is checked against the same model before it was sped up: the loss, and the first norm's gradient."""
    torch.manual_seed(0)
    model, tokens = _model(case, device), torch.randint(case.shape[4], case.shape[:2], device=device)
    labels = tokens.clone()
    labels[:, : case.shape[1] // 2 * (case.variant == "half-ignored")] = -100

    def loss() -> Any:
        return model(input_ids=tokens, labels=labels, use_cache=False).loss

    def probe() -> tuple[Any, ...]:
        value = loss()
        value.backward()
        gradient = model.model.layers[0].input_layernorm.weight.grad
        model.zero_grad()
        return value.detach().double(), gradient.double()

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    expected, optimizer = probe(), torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    with speed_up(model):
        error = max(((a - b).norm() / b.norm()).nan_to_num(1).item() for a, b in zip(probe(), expected, strict=True))
        if error > (1e-3 if case.dtype == "float32" else 0.1):
            return Measurement(case, provider, "wrong", f"relative error {error:.2g}")
        layers = sum(p.numel() for p in model.model.layers.parameters()) + case.shape[3] * case.shape[1] * case.shape[2]
        work = 2 * (tokens.numel() * layers + int((labels != -100).sum()) * model.lm_head.weight.numel())
        timings = []
        runs: list[tuple[Callable[[], object], int]] = [(torch.no_grad()(loss), 1), (step, 3)]
        for run, passes in runs:
            ms, host_ms = timing.median_ms(run, device, seconds)
            peak = training.held_bytes(model, optimizer) + timing.peak_memory(run, device)
            timings.append(Timing(ms, 1e3 * passes * work / ceilings.flops_per_s, peak / 2**20, host_ms))
    return Measurement(case, provider, "ok", "", error, *timings)


_SHAPE = 8, 2048, 2048, 16, 128256


def _unused(*_: Any) -> Any:
    raise NotImplementedError("a training step is measured in its own way")


WORKLOADS = {
    "training_step": Workload(
        dims="BATCHxLENGTHxHIDDENxLAYERSxCLASSES",
        ranks=range(5, 6),
        variants=("plain", "half-ignored"),
        cases=[(_SHAPE, "plain"), (_SHAPE, "half-ignored")],
        cpu_shape=(2, 128, 64, 2, 4096),
        inputs=_unused,
        floors=_unused,
        reference=_unused,
        measure=_measure,
        ours=lambda case: training.patched,
        eager=lambda case: training.unchanged,
        compiled=lambda case: training.compiled,
        peers={"liger-triton": lambda case: training.liger()},
    )
}
