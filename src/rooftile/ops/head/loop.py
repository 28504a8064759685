"""The one loop over a head's chunks."""

from operator import itemgetter
from typing import Any

import torch

from rooftile.ops.head.form import Form
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.head.projection import Chunk, HeadProjection, LayerGradients, Span
from rooftile.ops.head.protocol import ChunkLoss, Upstream
from rooftile.runtime import records


class HeadPass:
    """One pass of a loss over a head's chunks. Call `run`, or `hold` and then `release`."""

    def __init__(self, loss: ChunkLoss, layer: Layer, form: Form, settings: Settings, needs: list[bool]) -> None:
        self._loss, self._projection = loss, HeadProjection(layer, form, settings, needs)
        # The chunk whose logits are in the workspace, and each group's rows.
        self._last: Chunk | None = None
        self._rows: list[Any] = []

    def run(self, upstream: Upstream | None) -> tuple[Any, LayerGradients]:
        """Return the loss's results for all tokens and, if `upstream` is given, the layer's gradients."""
        for group in self._projection.groups:
            self._forward(group)
            if upstream is not None:
                self._backward(group, upstream)
        return self._all_rows(), self._projection.gradients()

    def hold(self) -> Any:
        """Return the loss's results for all tokens, and keep the last chunk's logits for `release`."""
        if self._projection.spans:
            self._forward(self._projection.spans)
        return self._all_rows()

    def release(self, upstream: Upstream) -> LayerGradients:
        self._backward(self._projection.spans, upstream)
        return self._projection.gradients()

    def _forward(self, group: list[slice]) -> None:
        projection, found = self._projection, []
        for visited in group:
            self._last = Chunk(projection, visited, backward_follows=any(projection.needs) and visited is group[-1])
            found.append(self._loss.forward(self._last))
        whole = Span(projection, slice(group[0].start, group[-1].stop))
        self._rows.append(self._loss.finish(whole, _joined(found)))

    def _backward(self, group: list[slice], upstream: Upstream) -> None:
        """Accumulate a group's gradients, starting with the last chunk, whose logits are still in memory."""
        for visited in reversed(group):
            chunk, self._last = self._last or Chunk(self._projection, visited, backward_follows=True), None
            own = slice(visited.start - group[0].start, visited.stop - group[0].start)
            rows = self._rows[-1] if len(group) == 1 else records.map_tensors(itemgetter(own), self._rows[-1])
            grad = self._loss.backward(chunk, rows, records.map_tensors(chunk.take, upstream))
            self._projection.accumulate(chunk, grad)
            # FP8 logits have memory of their own, which must be free before the next chunk's are computed.
            del grad

    def _all_rows(self) -> Any:
        rows = _joined(self._rows) if self._rows else self._loss.allocate(self._projection.weight, 0)
        return records.map_tensors(self._projection.scatter, rows)


def _joined(parts: list[Any]) -> Any:
    """Concatenate several chunks' results along the tokens."""
    if len(parts) == 1:
        return parts[0]
    return records.with_tensors(parts[0], tuple(map(torch.cat, zip(*map(records.tensors, parts), strict=True))))
