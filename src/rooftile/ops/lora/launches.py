"""Launches the LoRA kernels: once in forward and twice in backward for a group's adapters.

Every tile of tokens reads all of each adapter, so tall tiles read the least. Tall tiles fill the device only if their
columns are split among programs, which takes one more launch in each direction. Large layers and decoding do that.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.lora import plans
from rooftile.runtime.launch import Launcher

_Launcher = Launcher[plans.LoraTiles]


class Adapters(NamedTuple):
    """A group's adapters, with one entry per adapter in each list. They belong to the group's first layers."""

    a: list[Tensor]
    b: list[Tensor]
    #: Dropout masks of the input's shape, which are False where an element is dropped.
    kept: list[Tensor | None]
    #: The scales, including dropout's rescaling.
    scales: list[float]


class Sums(NamedTuple):
    """The tensors from which the adapters' gradients are computed, together with the outputs' gradients."""

    input: Tensor | None
    reduced: Tensor
    d_reduced: Tensor


def unfilled_reduced(like: Tensor, adapters: Adapters, dtype: torch.dtype) -> Tensor:
    widest = max([0] + [a.shape[0] for a in adapters.a])
    return like.new_empty((len(adapters.a), math.prod(like.shape[:-1]), widest), dtype=dtype)


def update(
    launcher: _Launcher, reduced: Tensor, x: Tensor | None, ys: list[Tensor], adapters: Adapters, backward: bool
) -> None:
    """Fill `reduced` with the low-rank activations, and add the adapters' outputs to `ys`.

    In backward, `ys` are the outputs' gradients: fill `reduced` with the low-rank gradients, and add to the input's
    gradient `x`.
    """
    (count, tokens, widest), tiles = reduced.shape, launcher.tiles
    args, weights = _update_arguments(reduced, x, ys, adapters, backward)
    kernel, lanes, sizes = launcher.kernels._lora_update, 1 if backward else count, (tokens, widest, reduced.itemsize)
    reduce, expand = tiles.reduce, tiles.expand
    if tokens * weights < tiles.large_work or reduced.itemsize == 4:
        reduce = expand = tiles.few if _is_decoding(ys[0], tokens) else None
    if reduce is None or expand is None:
        plan, _ = plans.update(launcher.profile, tiles.update, lanes, *sizes)
        return launcher.launch(kernel, plan, *args, None, 1, 1, "whole", lanes, plan.stages)
    partials = _partial_sums(launcher, reduce, reduced, args)
    plan, parts = plans.update(launcher.profile, expand, lanes, *sizes)
    return launcher.launch(kernel, plan, *args, partials, partials.shape[1], parts, "expand", lanes, plan.stages)


def operands(
    launcher: _Launcher, reduced: Tensor, x: Tensor | None, ys: list[Any], adapters: Adapters, backward: bool
) -> tuple[Tensor, Tensor]:
    """Fill `reduced` as `update` does, but return two matrices whose product a matmul is to add.

    In forward, the second matrix is transposed and has a row for each adapted output.
    """
    (count, tokens, widest), padded = reduced.shape, plans.padded(reduced.shape[2])
    assert launcher.tiles.reduce is not None
    args, _ = _update_arguments(reduced, x, ys, adapters, backward)
    partials, matrices, widths = _partial_sums(launcher, launcher.tiles.reduce, reduced, args), list[Any](), []
    for a, b, scale in zip(adapters.a, adapters.b, adapters.scales, strict=True):
        widths.append(a.shape[1] if backward else b.shape[0])
        matrices += a if backward else b, scale, widths[-1], a.shape[0]
    matrices += [None, 0.0, 0, 0] * (plans.TOGETHER - count)
    narrow = launcher.scratch((tokens, count * padded), reduced.dtype)
    shape = (count * padded, widths[0]) if backward else (sum(widths), count * padded)
    expansion = launcher.scratch(shape, reduced.dtype)
    args = [partials, partials.shape[1], reduced, narrow, expansion, tokens, *matrices, count, widest, padded, backward]
    launcher.launch(launcher.kernels._lora_operands, plans.operands(launcher.profile, max(tokens, *widths)), *args)
    return narrow, expansion


def _update_arguments(
    reduced: Tensor, x: Tensor | None, ys: list[Tensor], adapters: Adapters, backward: bool
) -> tuple[list[Any], int]:
    """Return the leading arguments of `_lora_update`, and the count of the adapted layers' weights."""
    (count, tokens, widest), inputs, weights = reduced.shape, adapters.a[0].shape[1], 0
    args: list[Any] = [x, reduced, tokens, inputs]
    for y, a, b, kept, scale in zip(ys, *adapters, strict=False):
        outputs, rank = b.shape
        args += y, a, b, kept, scale, outputs, rank
        weights += inputs * outputs
    args += [None, None, None, None, 0.0, 0, 0] * (plans.TOGETHER - count) + [widest, plans.padded(widest), backward]
    return args, weights


def _partial_sums(launcher: _Launcher, tile: plans.StreamTile, reduced: Tensor, args: list[Any]) -> Tensor:
    count, tokens, widest = reduced.shape
    plan, terms = plans.update(launcher.profile, tile, count, tokens, widest, reduced.itemsize)
    partials = launcher.scratch((count, terms, tokens, widest))
    launcher.launch(launcher.kernels._lora_update, plan, *args, partials, terms, terms, "reduce", count, plan.stages)
    return partials


def _is_decoding(y: Tensor, tokens: int) -> bool:
    """Whether the call looks like decoding, with one token per row. A graph replays that, so launches are cheap."""
    return y.shape[1:-1] == (1,) and tokens <= plans.FEW_TOKENS


def gradients(launcher: _Launcher, out: list[Any], grads: list[Tensor], sums: Sums, adapters: Adapters) -> None:
    """Fill `out` with the gradients of each adapter's A and B in turn. Entries that are None are skipped."""
    (count, tokens, widest), inputs = sums.reduced.shape, adapters.a[0].shape[1]
    args: list[Any] = [*sums, tokens, inputs]
    widths: list[int] = []
    for grad, d_a, d_b, b, kept in zip(grads, out[::2], out[1::2], adapters.b, adapters.kept, strict=False):
        outputs, rank = b.shape
        args += grad, d_a, d_b, kept, outputs, rank
        widths += 0 if d_a is None else inputs, 0 if d_b is None else outputs
    args += [None, None, None, None, 0, 0] * (plans.TOGETHER - count)
    plan = plans.gradients(launcher.profile, launcher.tiles.gradients, sums.reduced.itemsize, *widths)
    launcher.launch(launcher.kernels._lora_gradients, plan, *args, widest, plans.padded(widest))
