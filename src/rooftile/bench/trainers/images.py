"""What a job with images needs: Qwen3-VL's vision tower, and a collator that gives each example a random image."""

import math
import random
from typing import Any

import torch

from rooftile.bench.steps.batches import IGNORED
from rooftile.bench.trainers.jobs import TrainerJob
from rooftile.bench.workload import require

#: A token of an image is a square of patches with this side. Each patch has two frames of 16 by 16 pixels in 3 colours.
_MERGED, _PATCH_VALUES = 2, 2 * 16 * 16 * 3
#: The vocabulary's last ids mark an image's start, its tokens, its end, and a video's tokens.
RESERVED = 4


def with_tower(job: TrainerJob, text: Any) -> Any:
    """Return the config of the whole model, given `text`, the config of its language model."""
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
    if job.is_tiny:
        tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": [0]}
    tower |= {"num_heads": 16, "out_hidden_size": text.hidden_size}
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    ids = dict(zip(names, range(text.vocab_size - RESERVED, text.vocab_size), strict=True))
    return require("transformers").Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=True, **ids)


def with_image(job: TrainerJob, example: dict[str, Any], generator: random.Random) -> dict[str, Any]:
    """Put an image's tokens before the example's."""
    height, width = (math.ceil(job.image_side * generator.uniform(0.6, 1.4)) for _ in range(2))
    start = job.sizes[2] - RESERVED
    tokens = [start, *[start + 1] * (height * width), start + 2]
    text = {"input_ids": tokens + example["input_ids"], "labels": [IGNORED] * len(tokens) + example["labels"]}
    return text | {"grid": [1, _MERGED * height, _MERGED * width], "seed": generator.getrandbits(31)}


class Collator:
    def __init__(self, job: TrainerJob) -> None:
        self._image_token = job.sizes[2] - RESERVED + 1
        # Drawing each image anew would take the host as long as a step.
        most = math.ceil(1.4 * job.image_side * _MERGED + _MERGED) ** 2
        self._pixels = torch.randn(2 * most, _PATCH_VALUES, generator=torch.Generator().manual_seed(0))

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(x[name]) for x in examples], True, fill)
            for name, fill in [("input_ids", 0), ("labels", IGNORED)]
        )
        pixels = [self._pixels[x["seed"] % (len(self._pixels) // 2) :][: math.prod(x["grid"])] for x in examples]
        text = {"input_ids": ids, "labels": labels, "attention_mask": ids.sign()}
        images = {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.tensor([x["grid"] for x in examples])}
        return text | images | {"mm_token_type_ids": (ids == self._image_token).long()}
