"""Turn tokens into the batches of a few training steps."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from rooftile.bench.training import Batch

_IGNORED = -100


class RunShape(NamedTuple):
    steps: int
    rows: int
    length: int


def windows(tokens: list[int], shape: RunShape) -> list[Batch]:
    """Cut each row from a random place in one long text."""
    starts = torch.randint(len(tokens) - shape.length + 1, (shape.steps, shape.rows, 1))
    return [{"input_ids": x, "labels": x} for x in torch.tensor(tokens)[starts + torch.arange(shape.length)]]


def padded(documents: Iterator[list[int]], shape: RunShape) -> list[Batch]:
    """Put one document in each row, truncated to `shape.length` and padded on the right to the batch's longest."""

    def batch() -> Batch:
        rows = [torch.tensor(tokens[: shape.length]) for tokens in islice(documents, shape.rows)]
        labels = pad_sequence(rows, batch_first=True, padding_value=_IGNORED)
        return {"input_ids": labels.clamp_min(0), "labels": labels, "attention_mask": (labels != _IGNORED).long()}

    return [batch() for _ in range(shape.steps)]


def packed(documents: Iterator[list[int]], shape: RunShape) -> list[Batch]:
    """Pack documents end to end, told apart by their positions. What does not fit in a row is dropped."""

    def row() -> tuple[list[int], list[int]]:
        tokens: list[int] = []
        positions: list[int] = []
        while len(tokens) < shape.length:
            document = next(documents)[: shape.length - len(tokens)]
            tokens += document
            positions += range(len(document))
        return tokens, positions

    def batch() -> Batch:
        tokens, positions = map(torch.tensor, zip(*(row() for _ in range(shape.rows)), strict=True))
        # Nothing predicts a document's first token.
        return {"input_ids": tokens, "labels": tokens.where(positions > 0, _IGNORED), "position_ids": positions}

    return [batch() for _ in range(shape.steps)]
