"""The history of each token in a batch: the earlier tokens of its document, and those of the documents it continues."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.layer.arrays import Integers, np
from rooftile.layer.layout import sent_to
from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import DeltaOperands, Documents
from rooftile.layer.recurrent.mixers import Filter
from rooftile.ops.convolution.op import convolve


class _Generation(NamedTuple):
    """The documents that have equally many ancestors, and each one's parent among the generation before."""

    documents: Documents
    parents: Tensor | None


class _Extended(NamedTuple):
    """The tokens in a longer row, in which each document follows a copy of the few tokens that it continues."""

    tokens: Tensor
    positions: Tensor
    #: Where the tokens lie that are no copies.
    own: Tensor


class BatchHistory:
    def __init__(self, sizes: Sequence[int], parents: Sequence[int] | None, device: torch.device) -> None:
        """The documents lie end to end in the flattened batch. One with fewer ancestors comes before one with more."""
        self._sizes, self._parents, self._device = sizes, parents or [-1] * len(sizes), device
        self._starts = [0, *itertools.accumulate(sizes)]
        self._extended: dict[int, _Extended] = {}

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        if len(self._generations) == 1:
            return convolve(x, *filter, self._positions.view(x.shape[:2]))
        tokens, positions, own = self._extended_by(filter.weight.shape[1] - 1)
        # Unlike that of `index_select`, an embedding's backward adds a token's gradients with no atomics.
        return convolve(F.embedding(tokens, x[0]), *filter, positions).index_select(1, own)

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        return self.delta_rule_with_states(operands, False)[0]

    def delta_rule_with_states(self, operands: DeltaOperands, with_last: bool) -> tuple[Tensor, Tensor]:
        """The second result has the states in which the last generation ends."""
        generations = self._generations
        sizes, outputs = [int(x.documents.sizes.sum()) for x in generations], list[Tensor]()
        parts, states = zip(*[_split(x.flatten(0, 1), sizes) for x in operands], strict=True), operands.v.new_empty(0)
        for (documents, parents), part in zip(generations, parts, strict=True):
            wanted = with_last or documents is not generations[-1].documents
            first = None if parents is None else states[parents]
            output, states = delta_rule.run(DeltaOperands(*part), documents, first, wanted)
            outputs.append(output)
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(operands.v.shape), states

    @cached_property
    def _positions(self) -> Tensor:
        return sent_to(self._device, _counted(self._sizes))

    @cached_property
    def _generations(self) -> list[_Generation]:
        depths: list[int] = []
        for parent in self._parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        found, eldest = list[_Generation](), 0
        for _, group in itertools.groupby(range(len(depths)), depths.__getitem__):
            numbers = list(group)
            parents = sent_to(self._device, [self._parents[i] - eldest for i in numbers]) if found else None
            found.append(_Generation(Documents([self._sizes[i] for i in numbers], self._device), parents))
            eldest = numbers[0]
        return found

    def _extended_by(self, count: int) -> _Extended:
        if count not in self._extended:
            runs: list[Integers] = []
            for parent, start, size in zip(self._parents, self._starts, self._sizes, strict=False):
                before = runs[parent][-count:] if parent >= 0 and count else np.arange(0)
                runs.append(np.concatenate([before, np.arange(start, start + size)]))
            tokens, lengths = np.concatenate(runs), [len(x) for x in runs]
            own = np.flatnonzero(tokens >= np.repeat(self._starts[:-1], lengths))
            tables = tokens[None], _counted(lengths)[None], own
            self._extended[count] = _Extended(*[sent_to(self._device, x) for x in tables])
        return self._extended[count]


def _split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """The backward of a split would copy its one part's gradient."""
    return [x] if len(sizes) == 1 else x.split(sizes)


def _counted(sizes: Sequence[int]) -> Tensor:
    """Number each document's tokens from 0."""
    return torch.from_numpy(np.concatenate([np.arange(size, dtype=np.int32) for size in sizes]))
