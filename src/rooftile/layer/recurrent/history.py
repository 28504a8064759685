"""Running recurrent mixers on a batch of documents.

A token's history is the earlier tokens of its document, and the tokens of any shared prefixes that the document
continues.
"""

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
    """The documents at one depth of the prefix tree, and the index of each one's parent within the previous depth."""

    documents: Documents
    parents: Tensor | None


class _Extended(NamedTuple):
    """A longer row for the convolution, in which each document follows a copy of its prefix's last few tokens."""

    tokens: Tensor
    positions: Tensor
    #: The indices, in that row, of the tokens that are not copies.
    own: Tensor


class BatchHistory:
    def __init__(self, sizes: Sequence[int], parents: Sequence[int] | None, device: torch.device) -> None:
        """The documents must lie end to end in the flattened batch, in order of their depth in the prefix tree."""
        self._sizes, self._parents, self._device = sizes, parents or [-1] * len(sizes), device
        self._starts = [0, *itertools.accumulate(sizes)]
        self._extended: dict[int, _Extended] = {}

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        if len(self._generations) == 1:
            return convolve(x, *filter, self._positions.view(x.shape[:2]))
        tokens, positions, own = self._extended_by(filter.weight.shape[1] - 1)
        # Unlike `index_select`, `F.embedding` sums a token's gradients without atomics.
        return convolve(F.embedding(tokens, x[0]), *filter, positions).index_select(1, own)

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        return self.delta_rule_with_states(operands, False)[0]

    def delta_rule_with_states(self, operands: DeltaOperands, with_last: bool) -> tuple[Tensor, Tensor]:
        """Return the rule's output and, if `with_last` is true, the final states of the deepest documents."""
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
    """Split `x`, unless there is only one part, whose gradient the split's backward would copy for nothing."""
    return [x] if len(sizes) == 1 else x.split(sizes)


def _counted(sizes: Sequence[int]) -> Tensor:
    """Number each document's tokens from 0."""
    return torch.from_numpy(np.concatenate([np.arange(size, dtype=np.int32) for size in sizes]))
