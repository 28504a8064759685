"""The history of a batch in a user's own CUDA graph, where the host can neither read the documents nor send tables.

The delta rule's chunks therefore follow the rows. Where a document starts, the state decays to nothing instead of being
replaced, so unlike in other histories a NaN would reach the row's later documents.
"""

from functools import cached_property

import torch
from torch import Tensor

from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import CHUNK, Chunks, DeltaOperands
from rooftile.layer.recurrent.fixed import FixedHistory
from rooftile.layer.recurrent.mixers import Filter
from rooftile.ops.convolution.op import convolve
from rooftile.ops.convolution.positions import positions_from
from rooftile.runtime.tiling import ceil_div

# This log decay leaves 1e-13 of a state. A stronger one would cost the rule's running sums of decays their precision.
_FORGETTING = -30.0


class DeviceHistory:
    def __init__(self, shape: tuple[int, int], bounds: Tensor | None, device: torch.device) -> None:
        """The bounds are those of a `Reach`. If they are None, each row is one document."""
        self._rows, self._length = shape
        self._has_documents = bounds is not None
        self._row_bounds = torch.arange(self._rows + 1, device=device) * self._length
        starts = self._row_bounds if bounds is None else bounds.to(device)
        self._positions = positions_from(starts, *shape, most=self._length)

    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        return convolve(x, *filter, self._positions)

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        if self._has_documents:
            is_first = self._positions[..., None] == 0
            operands = operands._replace(decay=operands.decay.masked_fill(is_first, _FORGETTING))
        tokens = [x.flatten(0, 1) for x in operands]
        if delta_rule.runs_in_fla(operands.q):
            output = self._rows_end_to_end.delta_rule(DeltaOperands(*[x[None] for x in tokens]))
        else:
            output = delta_rule.in_pytorch(DeltaOperands(*tokens), self._chunks, None)[0]
        return output.view(operands.v.shape)

    @cached_property
    def _rows_end_to_end(self) -> FixedHistory:
        """The warm-up gave flash-linear-attention one packed row, and a capture cannot autotune it for another form."""
        each = ceil_div(self._length, CHUNK)
        chunk = torch.arange(self._rows * each, device=self._positions.device)
        chunks = torch.stack([chunk // each, chunk % each], 1)
        return FixedHistory(self._positions.view(1, -1), self._row_bounds, chunks)

    @cached_property
    def _chunks(self) -> Chunks:
        return Chunks.of_rows(self._rows, self._length, self._positions.device)
