"""The chunk loop of every `linear_*` op: a linear layer whose logits exist for only a few tokens at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime import checks, library
from rooftile.runtime.devices import is_capturing, profile_for
from rooftile.runtime.tiling import ceil_div, round_up

_MIB = 2**20
LARGEST_WORKSPACE = 2048 * _MIB
_FROZEN_BYTES, _PER_TOKEN_BYTES = 600 * _MIB, 1280 * _MIB
# Each chunk reads the whole weight, and reads and writes its gradient. Below this, that traffic outlasts the matmuls.
_MIN_TOKENS = 1024
# A 16-bit sum of this many chunks stays within twice the error of one matmul.
_NARROW_CHUNKS = 4
# Matmul tiles are this tall, and rows of logits start on a cache line.
_TOKEN_TILE, _ROW_ALIGN = 128, 64
# cuBLAS runs up to five times slower unless the class count is a multiple of this, so the last few classes go apart.
_CLASS_ALIGN = 8


class Settings(NamedTuple):
    """The keywords that every `linear_*` op takes, checked."""

    max_workspace_bytes: int | None
    accumulate_wide: bool
    skip_ignored: bool


def prepare(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    max_workspace_bytes: int | None,
    accum_dtype: torch.dtype | None,
    skip_ignored: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Settings]:
    """Check a head's arguments. Returns its operands in the matmul's dtype, with the input as rows."""
    checks.tensor("input", input, min_dims=1)
    checks.tensor("linear_weight", linear_weight, device=input.device)
    if linear_weight.dim() != 2 or linear_weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear_weight must have shape (classes, {input.shape[-1]}), got {tuple(linear_weight.shape)}"
        )
    if linear_bias is not None:
        checks.tensor("linear_bias", linear_bias, shape=linear_weight.shape[:1], device=input.device)
    if max_workspace_bytes is not None:
        checks.integer("max_workspace_bytes", max_workspace_bytes, 1)
    checks.one_of("accum_dtype", accum_dtype, (None, torch.float32))

    input, linear_weight = library.autocast(input), library.autocast(linear_weight)
    checks.tensor("linear_weight", linear_weight, (input.dtype,))
    if linear_bias is not None:
        linear_bias = library.autocast(linear_bias)
        checks.tensor("linear_bias", linear_bias, (input.dtype,))
    settings = Settings(max_workspace_bytes, accum_dtype is not None, bool(skip_ignored))
    return input.reshape(input.shape[:-1].numel(), input.shape[-1]), linear_weight, linear_bias, settings


def needed(*operands: Tensor | None) -> list[bool]:
    return [torch.is_grad_enabled() and x is not None and x.requires_grad for x in operands]


def allocate_gradients(input: Tensor, weight: Tensor, needs: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors like those that `Head.gradients` returns: empty where no gradient is needed."""
    shapes = input.shape, weight.shape, weight.shape[:1]
    d_input, d_weight, d_bias = (input.new_empty(s if need else 0) for s, need in zip(shapes, needs, strict=True))
    return d_input, d_weight, d_bias


def chunk_size(tokens: int, row_bytes: int, limit: int | None, trains: bool, per_token: bool) -> int:
    """Tokens a chunk: at least one, and else as even as the workspace allows."""
    if limit is not None:
        most = limit // row_bytes
    elif not trains:
        most = _FROZEN_BYTES // row_bytes
    elif per_token:
        most = _PER_TOKEN_BYTES // row_bytes
    else:
        share = round_up(ceil_div(tokens, _NARROW_CHUNKS), _TOKEN_TILE)
        most = min(LARGEST_WORKSPACE // row_bytes, max(_MIN_TOKENS, share))
    if tokens <= max(1, most):
        return max(1, tokens)
    even = ceil_div(tokens, ceil_div(tokens, max(1, most)))
    tiled = round_up(even, _TOKEN_TILE)
    return tiled if tiled <= most else even


def whole_sequences(lengths: Sequence[int], chunk: int, most: int) -> list[list[slice]]:
    """Groups of chunks that begin and end with a sequence.

    A chunk grows past `chunk` tokens, up to `most`, so that there are no more of them than if they were cut anywhere.
    Only a sequence longer than `most` makes a group of several.
    """
    groups, start, stop = [], 0, 0
    for length, following in zip(lengths, [*lengths[1:], most], strict=False):
        stop += length
        if stop - start >= chunk or (stop > start and stop - start + following > most):
            groups.append(_cut(start, stop, ceil_div(stop - start, ceil_div(stop - start, most))))
            start = stop
    return groups


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class Head:
    """A linear layer over the kept tokens. For each of `spans`, the caller turns `logits()` into their gradient, in
    place, and hands that to `accumulate()`.

    `kept` is (sequences, tokens), and `needs` says which of the input, the weight and the bias get a gradient.
    """

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor,
        needs: list[bool],
        settings: Settings,
        per_token: bool,
    ) -> None:
        self.input, self.weight, self.bias, self.needs, self._settings = input, weight, bias, needs, settings
        # With `_index` only the kept tokens are visited. With `_mask` all are, and the ignored ones read as zeros.
        self._index: Tensor | None = None
        self._mask: Tensor | None = kept.flatten()
        #: The visited tokens of each sequence.
        self.lengths: list[int] = [kept.shape[1]] * len(kept)
        if settings.skip_ignored and not is_capturing(input.device):
            self.lengths, self._mask = kept.sum(1).tolist(), None
        self.tokens = sum(self.lengths)
        if self.tokens < len(input):
            self._index = kept.flatten().argsort(stable=True, descending=True)[: self.tokens]

        cut = len(weight) // _CLASS_ALIGN * _CLASS_ALIGN
        self._classes = [slice(cut, None), slice(cut)] if 0 < cut < len(weight) else [slice(None)]
        self._row_stride = round_up(max(1, len(weight)), _ROW_ALIGN)
        self._row_bytes = self._row_stride * input.itemsize
        self._chunk = chunk_size(self.tokens, self._row_bytes, settings.max_workspace_bytes, any(needs[1:]), per_token)
        #: Each chunk's place among the visited tokens.
        self.spans = _cut(0, self.tokens, self._chunk)
        self._accumulated = False

    def group_by_sequence(self) -> list[list[slice]]:
        """Cut the chunks anew, before any is visited. See `whole_sequences`."""
        most = max(1, (self._settings.max_workspace_bytes or LARGEST_WORKSPACE) // self._row_bytes)
        groups = whole_sequences(self.lengths, self._chunk, most)
        self.spans = [span for group in groups for span in group]
        return groups

    def place(self, span: slice) -> slice | Tensor:
        """Where some visited tokens are among all tokens."""
        return span if self._index is None else self._index[span]

    def gather(self, values: Tensor) -> Tensor:
        """Per-token values for the visited tokens."""
        return values if self._index is None else values[self._index]

    def scatter(self, values: Tensor, fill: int) -> Tensor:
        """A copy of the visited tokens' values, back among all tokens."""
        if self._index is None:
            return values.clone()
        return values.new_full((len(self.input), *values.shape[1:]), fill).index_copy_(0, self._index, values)

    def hidden(self, span: slice) -> Tensor:
        hidden = self.input[span] if self._index is None else self.input.index_select(0, self._index[span])
        # Zero times NaN is NaN, so an ignored row must not reach the matmuls as it is.
        return hidden if self._mask is None else hidden.where(self._mask[span, None], 0).contiguous()

    def workspace(self, hidden: Tensor) -> Tensor:
        """Unfilled room for a chunk's logits."""
        return self._buffer[: len(hidden), : len(self.weight)]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.workspace(hidden)
        for part in self._classes:
            if self.bias is None:
                torch.mm(hidden, self.weight[part].T, out=logits[:, part])
            else:
                torch.addmm(self.bias[part], hidden, self.weight[part].T, out=logits[:, part])
        return logits

    def accumulate(self, span: slice, hidden: Tensor, grad: Tensor, factors: Tensor | None = None) -> None:
        """Add a chunk's share of the gradients. The logits' gradient is `grad`, with its rows scaled by `factors`."""
        d_input, d_weight, d_bias = self._sums
        if d_input is not None:
            d_hidden = d_input[span] if self._index is None else hidden.new_empty(hidden.shape)
            product = d_hidden if factors is None else factors.new_empty(hidden.shape)
            for number, part in enumerate(self._classes):
                _matmul(grad[:, part], self.weight[part], product, add=number > 0)
            if factors is not None:
                torch.mul(product, factors[:, None], out=d_hidden)
            del product
            if self._index is not None:
                d_input.index_copy_(0, self._index[span], d_hidden)
        if d_weight is not None:
            if factors is not None:
                hidden = torch.mul(hidden, factors[:, None], out=hidden.new_empty(hidden.shape))
            for part in self._classes:
                _matmul(grad[:, part].T, hidden, d_weight[part], add=self._accumulated)
        if d_bias is not None:
            assert factors is None
            d_bias += grad.sum(0, dtype=d_bias.dtype)
        self._accumulated = True

    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        """The input's, the weight's and the bias's, in their dtype. The caller must hold no view of the workspace."""
        self.__dict__.pop("_buffer", None)
        d_input, d_weight, d_bias = (
            self.input.new_empty(0) if s is None else s.to(self.input.dtype) for s in self._sums
        )
        return d_input, d_weight, d_bias

    @cached_property
    def _buffer(self) -> Tensor:
        return self.input.new_empty((max(span.stop - span.start for span in self.spans), self._row_stride))

    @cached_property
    def _sums(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        input, weight, wide = self.input, self.weight, library.compute_dtype(self.input.dtype)
        narrow = len(self.spans) <= _NARROW_CHUNKS and not self._settings.accumulate_wide
        allocate = input.new_empty if self.tokens == len(input) > 0 else input.new_zeros
        d_input = allocate(input.shape) if self.needs[0] else None
        allocate = weight.new_empty if self.tokens else weight.new_zeros
        d_weight = allocate(weight.shape, dtype=weight.dtype if narrow else wide) if self.needs[1] else None
        return d_input, d_weight, weight.new_zeros(len(weight), dtype=wide) if self.needs[2] else None


def _matmul(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write or add a @ b to `out`, which may be fp32 where the operands are 16-bit."""
    if out.dtype == a.dtype:
        return out.addmm_(a, b) if add else torch.mm(a, b, out=out)
    if profile_for(out.device).widening_matmul:
        return torch.addmm(out, a, b, out_dtype=out.dtype, out=out) if add else torch.mm(a, b, out.dtype, out=out)
    # Widen the operands a tile at a time, so that no copy rivals the workspace.
    step = 4096
    for row in range(0, a.shape[0], step):
        for k in range(0, a.shape[1], step):
            left, right = a[row : row + step, k : k + step].to(out.dtype), b[k : k + step].to(out.dtype)
            _matmul(left, right, out[row : row + step], add or k > 0)
    return out
