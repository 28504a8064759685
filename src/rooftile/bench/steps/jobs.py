"""The training jobs. A case's variant names a job, and its shape gives the sizes of the batch and the model."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from rooftile.bench import training
from rooftile.bench.steps import architectures, batches
from rooftile.bench.workload import Case, require
from rooftile.ops.fp8.scaling import Fp8Recipe


class Shape(NamedTuple):
    rows: int
    length: int
    hidden: int
    layers: int
    classes: int


@dataclass(frozen=True)
class StepJob:
    architecture: architectures.Architecture
    rows: int
    length: int
    layout: batches.Layout = batches.full
    #: If this is set, the model is cut to this many layers, so that it fits on one card.
    cut_to: int | None = None
    lora: bool = False
    four_bits: bool = False
    fp8: Fp8Recipe | Literal[False] = False
    #: Our level of checkpointing. At "layers" and "offload", the peers get transformers' own.
    checkpoint: str | None = None
    #: Whether each step has a different length, of at most `length`.
    varying: bool = False

    @property
    def shape(self) -> Shape:
        model = self.architecture
        return Shape(self.rows, self.length, model.hidden, self.cut_to or model.layers, model.classes)


_DENSE = StepJob(architectures.LLAMA_1B, 8, 2048)
_DENSE_8B = StepJob(architectures.QWEN3_8B, 2, 4096, cut_to=18)
_LONG = StepJob(architectures.QWEN3_8B, 1, 8192, lora=True)

DEFAULT_JOBS = {
    "dense": _DENSE,
    "dense-8b": _DENSE_8B,
    "padded": replace(_DENSE, layout=batches.padded_with_prompts),
    "packed": StepJob(architectures.LLAMA_1B, 1, 16384, batches.packed),
    "window": StepJob(architectures.GEMMA3_1B, 2, 8192),
    "lora": StepJob(architectures.QWEN3_8B, 2, 2048, lora=True),
    "qlora": StepJob(architectures.QWEN3_8B, 2, 2048, lora=True, four_bits=True),
    "moe": StepJob(architectures.QWEN3_30B_A3B, 2, 4096, cut_to=12),
    "gpt-oss": StepJob(architectures.GPT_OSS_20B, 1, 4096, cut_to=6),
    "long": _LONG,
    "long-mlp": replace(_LONG, checkpoint="mlp"),
    "long-layers": replace(_LONG, length=16384, checkpoint="layers"),
    "long-offload": replace(_LONG, length=16384, checkpoint="offload"),
    "dense-fp8": replace(_DENSE, fp8=Fp8Recipe()),
    "dense-fp8-head": replace(_DENSE, fp8=Fp8Recipe(head=True)),
    "dense-8b-fp8": replace(_DENSE_8B, fp8=Fp8Recipe()),
    "lora-small": StepJob(architectures.QWEN3_06B, 2, 512, lora=True),
    "prefixes": StepJob(architectures.QWEN3_17B, 8, 4352, batches.with_one_prompt, lora=True, checkpoint="layers"),
    "varying": replace(_DENSE, layout=batches.padded, varying=True),
}
#: These jobs run only when asked for. They also time forward alone, as an op's cases do.
FORWARD_JOBS = {"plain": _DENSE, "half-ignored": replace(_DENSE, layout=batches.half_ignored)}
JOBS = DEFAULT_JOBS | FORWARD_JOBS


def new_model(case: Case, device: torch.device) -> Any:
    """Build the job's model on the device, with the same random weights each time."""
    job, shape = JOBS[case.variant], Shape(*case.shape)
    config = job.architecture.config(shape.hidden, shape.layers, shape.classes)
    torch.manual_seed(0)
    with device:
        model = require("transformers").AutoModelForCausalLM.from_config(config, dtype=case.torch_dtype)
        if job.four_bits and device.type != "meta":
            model = training.in_four_bits(model, case.torch_dtype)
        if job.checkpoint in ("layers", "offload"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if job.lora:
            # B is random too. At its usual zero, A would get no gradient and the adapters would change no output.
            model = training.with_lora(model, init_lora_weights=False)
    return model.train()


def new_batch(case: Case, length: int, seed: int = 0) -> batches.Batch:
    shape = Shape(*case.shape)
    tokens = torch.randint(shape.classes, (shape.rows, length), generator=torch.Generator().manual_seed(seed))
    return JOBS[case.variant].layout(tokens)
