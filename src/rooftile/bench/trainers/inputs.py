"""What a job trains on: a model with random weights, a tokenizer and random examples."""

import math
import random
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch

from rooftile.bench.steps.batches import IGNORED
from rooftile.bench.trainers import images
from rooftile.bench.trainers.jobs import TrainerJob
from rooftile.bench.workload import require

_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
_PAD, _EOS = 0, 1
_LOG_LENGTH = NormalDist(0, 0.6)


def config_of(job: TrainerJob) -> Any:
    config = job.architecture.config(*job.sizes)
    config.update({"pad_token_id": _PAD, "eos_token_id": _EOS, "bos_token_id": None})
    return images.with_tower(job, config) if job.image_side else config


def auto_class(job: TrainerJob) -> Any:
    return getattr(require("transformers"), "AutoModelForImageTextToText" if job.image_side else "AutoModelForCausalLM")


def write_model(job: TrainerJob, device: torch.device, folder: Path) -> None:
    """Save a checkpoint in bf16, as published ones are. The folder appears only once it is whole."""
    config = config_of(job)
    torch.manual_seed(0)
    with device:
        model = auto_class(job).from_config(config, dtype=torch.bfloat16)
    if config.model_type == "gemma4_text":
        # Gemma 4 leaves the scale of its attention scores to this weight. At 1, rounding errors would swamp the check.
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    partial = folder.with_name(folder.name + ".part")
    model.save_pretrained(partial, max_shard_size="2GB")
    _tokenizer(job.sizes[2]).save_pretrained(partial)
    partial.rename(folder)


def _tokenizer(classes: int) -> Any:
    """Return a tokenizer in which each ordinary token is a word that spells its id in digits."""
    tokenizers = require("tokenizers")
    words = [*_SPECIAL_TOKENS.values(), *map(str, range(len(_SPECIAL_TOKENS), classes))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return require("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL_TOKENS)


def examples(job: TrainerJob, seed: int) -> list[dict[str, Any]]:
    """Return the examples of one optimiser step."""
    generator = random.Random(seed)

    def texts(median: int) -> list[list[int]]:
        vocabulary = range(len(_SPECIAL_TOKENS), job.sizes[2] - images.RESERVED * bool(job.image_side))
        return [generator.choices(vocabulary, k=length) for length in _lengths(job, median, generator)]

    prompts, answers = texts(job.prompt), texts(job.answer)
    if job.trainer == "SFT":
        pairs = zip(prompts, answers, strict=True)
        found = [{"input_ids": x + y, "labels": [IGNORED] * len(x) + y} for x, y in pairs]
        return [images.with_image(job, x, generator) for x in found] if job.image_side else found
    if job.trainer == "DPO":
        triples = zip(prompts, answers, texts(job.answer), strict=True)
        return [{"prompt": _words(x), "chosen": " " + _words(y), "rejected": " " + _words(z)} for x, y, z in triples]
    return [{"prompt": _words(x)} for x in prompts]


def _lengths(job: TrainerJob, median: int, generator: random.Random) -> list[int]:
    """Draw log-normal lengths, each from its own slice of the distribution, so that a few steps are a fair sample."""
    count = job.examples_per_step
    quantiles = [(part + generator.random()) / count for part in generator.sample(range(count), count)]
    return [min(job.longest, math.ceil(median * math.exp(_LOG_LENGTH.inv_cdf(q)))) for q in quantiles]


def _words(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))
