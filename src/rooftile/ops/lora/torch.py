"""The PyTorch back end: the same steps as `launches.py`, done with PyTorch's matmuls."""

from typing import Any

from torch import Tensor

from rooftile.matmul import dense
from rooftile.matmul.dense import as_rows
from rooftile.ops.lora.launches import Adapters, Sums


def update(reduced: Tensor, x: Tensor | None, ys: list[Tensor], adapters: Adapters, backward: bool) -> None:
    dtype = reduced.dtype
    if backward:
        reduced.zero_()
    else:
        assert x is not None
        reduce(reduced, x, adapters)
    for part, y, a, b, kept, scale in zip(reduced, ys, *adapters, strict=False):
        narrow, a, b = part[:, : len(a)], a.to(dtype), b.to(dtype)
        if backward:
            dense.add(narrow, as_rows(y).to(dtype), b, scale)
            if x is not None:
                _add(x, narrow, a, kept)
        else:
            _add(y, narrow, b.T, None)


def reduce(reduced: Tensor, x: Tensor, adapters: Adapters) -> None:
    """Fill `reduced` with each adapter's low-rank activations, `scale * dropout(x) @ a.T`."""
    for part, a, _, kept, scale in zip(reduced.zero_(), *adapters, strict=True):
        dense.add(part[:, : len(a)], _dropped(x, kept).to(part.dtype), a.to(part.dtype).T, scale)


def gradients(out: list[Any], grads: list[Tensor], sums: Sums, adapters: Adapters) -> None:
    input, reduced, d_reduced = sums
    for i, (d_a, d_b) in enumerate(zip(out[::2], out[1::2], strict=True)):
        rank = len(adapters.a[i])
        if d_a is not None:
            assert input is not None
            wide = _dropped(input, adapters.kept[i]).to(reduced.dtype)
            d_a.copy_(dense.product(d_reduced[i, :, :rank].T, wide, d_a.dtype))
        if d_b is not None:
            d_b.copy_(dense.product(as_rows(grads[i]).to(reduced.dtype).T, reduced[i, :, :rank], d_b.dtype))


def _dropped(x: Tensor, kept: Tensor | None) -> Tensor:
    return as_rows(x if kept is None else x.where(kept, 0))


def _add(out: Tensor, narrow: Tensor, expansion: Tensor, kept: Tensor | None) -> None:
    if kept is None and out.dtype == narrow.dtype:
        dense.add(as_rows(out), narrow, expansion)
    else:
        as_rows(out).add_(_dropped(dense.product(narrow, expansion, narrow.dtype).view(out.shape), kept))
