"""Batches of random tokens, laid out as each job's collator would."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

IGNORED = -100
_PACKED_DOCUMENTS = 300, 1748, 700, 1348


class Batch(NamedTuple):
    #: The keyword arguments of the model's call.
    inputs: dict[str, Tensor]
    #: The length of each sequence, without its padding.
    documents: list[int]
    #: The length of the prefix that all the sequences share.
    common: int = 0

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[1]

    def to(self, device: torch.device) -> "Batch":
        return Batch({name: x.to(device) for name, x in self.inputs.items()}, *self[1:])


# A layout turns tokens of shape (rows, length) into a batch.
Layout = Callable[[Tensor], Batch]


def full(tokens: Tensor) -> Batch:
    rows, length = tokens.shape
    return Batch({"input_ids": tokens, "labels": tokens.clone()}, [length] * rows)


def half_ignored(tokens: Tensor) -> Batch:
    batch = full(tokens)
    batch.inputs["labels"][:, : batch.length // 2] = IGNORED
    return batch


def padded(tokens: Tensor) -> Batch:
    """Pad the rows on the right. Their lengths are evenly spaced, and the last row is full."""
    rows, length = tokens.shape
    lengths = (torch.arange(1, rows + 1) * length // rows).clamp_min(1)
    mask = torch.arange(length) < lengths[:, None]
    inputs = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.where(mask, IGNORED)}
    return Batch(inputs, lengths.tolist())


def padded_with_prompts(tokens: Tensor) -> Batch:
    """The first half of each sequence has no loss."""
    batch = padded(tokens)
    for labels, length in zip(batch.inputs["labels"], batch.documents, strict=True):
        labels[: length // 2] = IGNORED
    return batch


def with_one_prompt(tokens: Tensor) -> Batch:
    """Give all rows one prompt. Each row's own answer is a sixteenth as long, and only the answer has a loss."""
    rows, length = tokens.shape
    prompt = length * 16 // 17
    tokens = torch.cat([tokens[:1, :prompt].expand(rows, -1), tokens[:, prompt:]], 1)
    inputs = {"input_ids": tokens, "labels": tokens.where(torch.arange(length) >= prompt, IGNORED)}
    return Batch(inputs | {"attention_mask": torch.ones_like(tokens)}, [length] * rows, prompt)


def packed(tokens: Tensor) -> Batch:
    """Lay documents end to end, told apart by their positions alone. They shrink to fit a short row."""
    rows, length = tokens.shape
    scale = min(1, length / sum(_PACKED_DOCUMENTS))
    sizes = itertools.cycle(max(2, round(scale * size)) for size in _PACKED_DOCUMENTS)
    documents: list[int] = []
    while room := length - sum(documents):
        documents.append(min(next(sizes), room))
    positions = torch.cat([torch.arange(size) for size in documents]).repeat(rows, 1)
    inputs = {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, IGNORED)}
    return Batch(inputs, documents * rows)
