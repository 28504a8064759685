"""The head's three matmuls, a chunk of tokens at a time."""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from rooftile.distributed import vocabulary
from rooftile.matmul import dense
from rooftile.ops.head import chunks
from rooftile.ops.head.form import Form
from rooftile.ops.head.fp8 import Fp8Matmuls, GradientCaster
from rooftile.ops.head.layer import Layer, Settings
from rooftile.runtime import checks, library
from rooftile.runtime.devices import is_capturing
from rooftile.runtime.tiling import round_up

# Rows of logits start on a cache line.
_ROW_ALIGN = 64
# cuBLAS runs up to five times slower unless the class count is a multiple of this, so the rest get a separate matmul.
_CLASS_ALIGN = 8
#: Below this many multiplications per matmul, a GPU runs the head's kernels faster than the host can launch them.
SMALL_WORK = 2**36

LayerGradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def is_small(layer: Layer) -> bool:
    """Whether the head is bound by the host, so that a synchronisation or an extra launch costs more than it saves."""
    return not layer.input.is_cpu and len(layer.input) * layer.weight.numel() < SMALL_WORK


def is_quicker_whole(layer: Layer, settings: Settings) -> bool:
    """Whether a plain linear layer should take the engine's place, and hold all its logits and their gradient."""
    # In fp16 the engine keeps gradients from underflowing. A compiled graph must serve every count of tokens.
    if torch.compiler.is_compiling() or settings.dtype == torch.float16 or layer.expansion is not None:
        return False
    if settings.fp8_scaling is not None:
        return False
    (tokens, _), classes = layer.input.shape, layer.weight.shape[0]
    fits = 2 * tokens * classes * settings.dtype.itemsize <= (settings.max_workspace_bytes or chunks.FROZEN_BYTES)
    return fits and classes % _CLASS_ALIGN == 0 and is_small(layer)


def _kept_lengths(kept: Tensor, known: int | None) -> list[int]:
    if known is None:
        return kept.sum(1).tolist()
    checks.require(kept.sum() == known, RuntimeError, "the labels changed while the model ran")
    return [known]


class HeadProjection:
    """A head's matmuls over the "visited" tokens: the non-ignored ones, or else all, with ignored ones read as zeros.

    `needs` says which of the layer's operands get a gradient.
    """

    def __init__(self, layer: Layer, form: Form, settings: Settings, needs: list[bool]) -> None:
        self.layer, self.settings, self.needs = layer, settings, needs
        self.weight = layer.weight.to(settings.dtype)
        self.bias = None if layer.bias is None else layer.bias.to(settings.dtype)
        self.expansion = None if layer.expansion is None else layer.expansion.to(settings.dtype)
        #: The visited tokens' indices, or None if all are visited. `mask` is None if ignored tokens are skipped.
        self.index: Tensor | None = None
        self.mask: Tensor | None = form.kept.flatten()
        lengths = [form.kept.shape[1]] * len(form.kept)
        # Ranks with uneven shards must not differ in the tokens that they visit.
        alone = form.coupling != "batch" and not form.lockstep
        self.is_small = alone and is_small(layer)
        if settings.skip_ignored and not self.is_small and not is_capturing(layer.input.device):
            lengths, self.mask = _kept_lengths(form.kept, settings.kept), None
        self.tokens = sum(lengths)
        if self.tokens < len(layer.input):
            self.index = form.kept.flatten().argsort(stable=True, descending=True)[: self.tokens]

        classes = len(self.weight)
        cut = classes // _CLASS_ALIGN * _CLASS_ALIGN
        self._parts = [slice(cut, None), slice(cut)] if 0 < cut < classes else [slice(None)]
        self._row_stride = round_up(max(1, classes), _ROW_ALIGN)
        row_bytes = self._row_stride * (settings.dtype.itemsize + form.bytes_beside)
        if form.lockstep:
            row_bytes = int(
                vocabulary.gather(layer.input.new_full((), row_bytes, dtype=torch.int64), form.lockstep).max()
            )
        #: Each chunk's place among the visited tokens, in groups of coupled ones.
        self.groups = chunks.groups(lengths, form, row_bytes, settings.max_workspace_bytes, trains=any(needs[1:]))
        self.spans = [span for group in self.groups for span in group]
        self._accumulated = False
        self._fp8: Fp8Matmuls | None = None
        if recipe := settings.recipe():
            self._fp8 = Fp8Matmuls(recipe, layer.input, form.kept.flatten(), self.weight, self.bias)

    def scatter(self, values: Tensor) -> Tensor:
        """Copy the visited tokens' values to their places among all tokens, with zeros elsewhere."""
        if self.index is None:
            return values.clone()
        return values.new_zeros((len(self.layer.input), *values.shape[1:])).index_copy_(0, self.index, values)

    def workspace(self, tokens: int) -> Tensor:
        """Return the uninitialised buffer for a chunk's logits. All chunks share it."""
        return self._buffer[:tokens, : len(self.weight)]

    def project(self, chunk: "Chunk") -> Tensor:
        if self._fp8 is not None:
            logits = self._fp8.logits(chunk.hidden)
        else:
            logits = self.workspace(len(chunk.hidden))
            self._write_logits(logits, chunk.hidden, self.weight, self.bias)
        if self.expansion is not None:
            for part in self._parts:
                dense.add(logits[:, part], chunk.reduced, self.expansion[part].T)
        return logits

    def project_beside(self, span: "Span", other: Layer) -> Tensor:
        """Compute another head's logits for these tokens, over the same classes and in that head's dtype."""
        hidden = span.take(other.input)
        logits = hidden.new_empty((len(hidden), self._row_stride))[:, : len(self.weight)]
        self._write_logits(logits, hidden, other.weight, other.bias)
        return logits

    def _write_logits(self, out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        for part in self._parts:
            dense.write(out[:, part], hidden, weight[part].T, None if bias is None else bias[part])

    def takes_cast_gradient(self) -> bool:
        """Whether only FP8 matmuls with one scale read the logits' gradient, so that a `GradientCaster` will do."""
        settings = self.settings
        one_scale = settings.fp8_scaling == "tensor" and settings.fp8_weight_gradient == "fp8"
        return one_scale and settings.backend != "torch" and not any(self.needs[2:])

    def accumulate(self, chunk: "Chunk", grad: Tensor | GradientCaster) -> None:
        """Add a chunk's share of the gradients, given that of its logits."""
        d_input, d_weight, d_bias, d_reduced, d_expansion = self._sums
        d_hidden, factors = None, chunk.row_factors
        if d_input is not None:
            d_hidden = d_input[chunk.visited] if self.index is None else d_input.new_empty(chunk.hidden.shape)
        if self._fp8 is not None:
            assert factors is None
            self._fp8.backward(grad, chunk.hidden, d_hidden, d_weight, adds=self._accumulated)
        else:
            assert isinstance(grad, Tensor)
            self._dense_backward(grad, chunk.hidden, factors, d_hidden, d_weight)
        if d_input is not None and d_hidden is not None and self.index is not None:
            d_input.index_copy_(0, self.index[chunk.visited], d_hidden)
        self._accumulated = True
        if not isinstance(grad, Tensor):
            return
        if d_bias is not None:
            assert factors is None
            d_bias += grad.sum(0, dtype=d_bias.dtype)
        for part in self._parts if self.expansion is not None else ():
            assert self.expansion is not None and factors is None
            if d_reduced is not None:
                d_reduced[chunk.place] += dense.product(grad[:, part], self.expansion[part], d_reduced.dtype)
            if d_expansion is not None:
                dense.add(d_expansion[part], grad[:, part].T, chunk.reduced)

    def _dense_backward(
        self, grad: Tensor, hidden: Tensor, factors: Tensor | None, d_hidden: Tensor | None, d_weight: Tensor | None
    ) -> None:
        """Run the two backward matmuls. `factors` scale `grad`'s rows, but are applied to the smaller matrices."""
        if d_hidden is not None:
            product = d_hidden if factors is None else factors.new_empty(hidden.shape)
            for number, part in enumerate(self._parts):
                (dense.add if number else dense.write)(product, grad[:, part], self.weight[part])
            if factors is not None:
                torch.mul(product, factors[:, None], out=d_hidden)
            del product
        if d_weight is not None:
            if factors is not None:
                hidden = torch.mul(hidden, factors[:, None], out=hidden.new_empty(hidden.shape))
            for part in self._parts:
                (dense.add if self._accumulated else dense.write)(d_weight[part], grad[:, part].T, hidden)

    def gradients(self) -> LayerGradients:
        """Free the workspace, and return the summed gradients. The caller must no longer hold a chunk."""
        self.__dict__.pop("_buffer", None)
        self._fp8 = None
        pairs = zip(self._sums, self.layer, strict=True)
        return cast(LayerGradients, tuple([None if g is None or x is None else g.to(x.dtype) for g, x in pairs]))

    @cached_property
    def _buffer(self) -> Tensor:
        return self.weight.new_empty((max(span.stop - span.start for span in self.spans), self._row_stride))

    @cached_property
    def _sums(self) -> LayerGradients:
        (input, weight, *small), wide = self.layer, library.compute_dtype(self.settings.dtype)
        few = len(self.spans) <= chunks.NARROW_CHUNKS and not self.settings.accumulate_wide
        allocate = input.new_empty if self.tokens == len(input) else input.new_zeros
        d_input = allocate(input.shape) if self.needs[0] else None
        allocate = weight.new_empty if self.tokens else weight.new_zeros
        dtype = weight.dtype if few and weight.dtype == self.settings.dtype else wide
        d_weight = allocate(weight.shape, dtype=dtype) if self.needs[1] else None
        pairs = zip(small, self.needs[2:], strict=True)
        d_bias, d_reduced, d_expansion = [
            x.new_zeros(x.shape, dtype=wide) if x is not None and need else None for x, need in pairs
        ]
        return d_input, d_weight, d_bias, d_reduced, d_expansion


class Span:
    """A range of the visited tokens."""

    def __init__(self, projection: HeadProjection, visited: slice) -> None:
        self.projection, self.visited = projection, visited
        #: The positions of these tokens among all tokens.
        self.place: slice | Tensor = visited if projection.index is None else projection.index[visited]

    def take(self, values: Tensor) -> Tensor:
        """Select these tokens' entries from a tensor that covers all tokens. A scalar is returned as it is."""
        return values[self.place] if values.dim() else values


class Chunk(Span):
    """A range of tokens whose logits fit in the workspace."""

    def __init__(self, projection: HeadProjection, visited: slice, backward_follows: bool) -> None:
        super().__init__(projection, visited)
        #: Whether the workspace will be as `forward` leaves it when `backward` comes.
        self.backward_follows = backward_follows
        self.hidden = self._rows_of(projection.layer.input)
        #: A loss may set these factors, which scale the rows of the gradient that it returns without a pass over it.
        self.row_factors: Tensor | None = None
        self._beside: Tensor | None = None

    @cached_property
    def logits(self) -> Tensor:
        return self.projection.project(self)

    def logits_beside(self, other: Layer) -> Tensor:
        """Return the logits of a second head, which gets no gradient. They are computed once per chunk."""
        if self._beside is None:
            self._beside = self.projection.project_beside(self, other)
        return self._beside

    @cached_property
    def reduced(self) -> Tensor:
        assert self.projection.layer.reduced is not None
        return self._rows_of(self.projection.layer.reduced)

    def _rows_of(self, operand: Tensor) -> Tensor:
        place, mask = self.place, self.projection.mask
        rows = operand[place] if isinstance(place, slice) else operand.index_select(0, place)
        rows = library.cast(rows, self.projection.settings.dtype)
        # Zero times NaN is NaN, so an ignored row must not reach the matmuls as it is.
        return rows if mask is None else rows.where(mask[self.visited, None], 0).contiguous()
