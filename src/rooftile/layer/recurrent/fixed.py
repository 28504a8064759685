"""A history whose tensors' shapes do not depend on the documents' lengths, so that a CUDA graph can be replayed on it.

The delta rule launches a program for each chunk of each document. Here the filler after the last document is cut into
as many short documents as bring the count of chunks to a fixed number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.layer.arrays import np
from rooftile.layer.layout import sent_to
from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import CHUNK, DeltaOperands
from rooftile.layer.recurrent.mixers import Filter
from rooftile.ops.convolution.op import convolve
from rooftile.runtime.tiling import ceil_div, next_power_of_2

_FEWEST_SPARE_CHUNKS = 8


def least_filler(documents: int) -> int:
    """Return how many tokens of filler a row of this many documents needs."""
    return 2 * _spare_chunks(documents)


def _spare_chunks(documents: int) -> int:
    """Each document may end in a chunk that it does not fill."""
    return max(_FEWEST_SPARE_CHUNKS, next_power_of_2(documents))


class FixedHistory(NamedTuple):
    #: Each token's position in its document, as (1, tokens). The filler's is -1.
    positions: Tensor
    #: The bounds of the documents, of the filler's pieces, and of enough empty documents to have one for each chunk.
    bounds: Tensor
    #: For each chunk, its document's index and its own index within that document.
    chunks: Tensor

    @staticmethod
    def of(sizes: Sequence[int], row_size: int, device: torch.device) -> "FixedHistory":
        """Describe a row that starts with documents of these sizes, and ends in at least their `least_filler`."""
        count, filler = row_size // CHUNK + _spare_chunks(len(sizes)), row_size - sum(sizes)
        missing = count - sum(ceil_div(size, CHUNK) for size in sizes)
        pieces = [*sizes, *((filler + i) // missing for i in range(missing))]
        positions = np.concatenate([*map(np.arange, sizes), np.full(filler, -1)]).astype(np.int32)
        bounds = np.cumsum([0, *pieces] + [0] * (count - len(pieces)))
        chunks = [(number, i) for number, size in enumerate(pieces) for i in range(ceil_div(size, CHUNK))]
        return FixedHistory(*[sent_to(device, x) for x in (positions[None], bounds, chunks)])

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        return convolve(x, *filter, self.positions)

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        # The library caches tables under the identity of the bounds, and a capture would leave out a cached table.
        return delta_rule.in_fla(operands, cu_seqlens=self.bounds.clone(), chunk_indices=self.chunks)[0]
