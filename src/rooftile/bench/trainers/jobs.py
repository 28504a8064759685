"""The jobs, and the order in which their rows run."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rooftile.bench.steps import architectures

OURS, PLAIN = "rooftile", "plain"
PROVIDERS = OURS, PLAIN, "liger", "compile", "unsloth"
#: GRPO samples this many completions for each prompt.
SAMPLES = 8
_TINY_HIDDEN, _TINY_CLASSES, _TINY_LENGTH_DIVISOR = 64, 512, 32


@dataclass(frozen=True)
class TrainerJob:
    trainer: Literal["SFT", "DPO", "GRPO"]
    architecture: architectures.Architecture
    weights: Literal["full", "LoRA", "QLoRA"]
    #: The median lengths. GRPO samples at most `answer` tokens.
    prompt: int
    answer: int
    batch: int
    accumulation: int
    timed_steps: int
    #: The GiB of the card that are set aside for a peer's process, and for ours, which uses more where that helps.
    gib: int
    our_gib: int
    #: The peer that is likely to be fastest. It runs before the others.
    closest_peer: str
    #: The fewest layers that have each of the architecture's kinds of layer.
    fewest_layers: int = 2
    longest: int = 1000
    #: The median side of each example's one image, in tokens. With 0 there are no images.
    image_side: int = 0
    is_tiny: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The model's hidden size, layers and classes."""
        model = self.architecture
        if self.is_tiny:
            return _TINY_HIDDEN, self.fewest_layers, _TINY_CLASSES
        return model.hidden, model.layers, model.classes

    @property
    def model_name(self) -> str:
        return self.architecture.name + "-tiny" * self.is_tiny

    @property
    def examples_per_step(self) -> int:
        return self.batch * self.accumulation // (SAMPLES if self.trainer == "GRPO" else 1)

    def tiny(self) -> "TrainerJob":
        """Return the same job at a size that suits a CPU."""
        prompt, answer, longest = (max(2, n // _TINY_LENGTH_DIVISOR) for n in (self.prompt, self.answer, self.longest))
        small = replace(self, prompt=prompt, answer=answer, longest=longest, image_side=min(2, self.image_side))
        return replace(small, gib=1, our_gib=1, is_tiny=True)


# The numbers are prompt, answer, batch, accumulation, timed_steps, gib and our_gib.
JOBS = {
    "sft-lora": TrainerJob("SFT", architectures.QWEN3_4B, "LoRA", 60, 140, 2, 4, 3, 10, 26, "compile"),
    "sft-qlora": TrainerJob("SFT", architectures.QWEN3_4B, "QLoRA", 60, 140, 2, 4, 2, 5, 24, "unsloth"),
    "sft-small": TrainerJob("SFT", architectures.QWEN3_06B, "full", 150, 350, 8, 1, 5, 13, 30, "compile"),
    "sft-long": TrainerJob("SFT", architectures.QWEN3_4B, "LoRA", 400, 500, 8, 1, 3, 17, 56, "compile"),
    "sft-full": TrainerJob("SFT", architectures.QWEN3_17B, "full", 400, 500, 8, 2, 3, 36, 100, "compile"),
    "dpo": TrainerJob("DPO", architectures.QWEN3_4B, "LoRA", 500, 200, 8, 1, 2, 21, 78, "unsloth"),
    "grpo": TrainerJob("GRPO", architectures.QWEN3_17B, "LoRA", 800, 128, 8, 4, 1, 14, 62, "unsloth"),
    "hybrid": TrainerJob("SFT", architectures.QWEN35_4B, "LoRA", 400, 500, 4, 1, 4, 15, 60, "unsloth", fewest_layers=4),
    "gemma4": TrainerJob(
        "SFT", architectures.GEMMA4_E2B, "LoRA", 400, 500, 4, 1, 4, 16, 44, "compile", fewest_layers=10
    ),
    "vision": TrainerJob("SFT", architectures.QWEN3_VL_4B, "LoRA", 60, 140, 4, 1, 4, 14, 40, "unsloth", image_side=20),
}


class Key(NamedTuple):
    """The job and the provider that name one row of the results."""

    job: str
    #: One of PROVIDERS. A second build of the same provider is named PROVIDER@LABEL.
    provider: str

    @property
    def kind(self) -> str:
        return self.provider.partition("@")[0]

    @property
    def priority(self) -> int:
        """Rows with lower numbers run first."""
        if self.provider in (OURS, JOBS[self.job].closest_peer):
            return 0
        return 1 if self.kind in (OURS, PLAIN) else 2

    def __str__(self) -> str:
        return f"{self.job}:{self.provider}"
