"""Launches the LoRA kernels: once in forward and twice in backward for a group's adapters. cuBLAS does the layers.

Every tile of tokens reads all of each adapter, so tall tiles read the least. Tall tiles fill the device only if their
columns are split among programs, which takes one more launch in each direction. Large layers and decoding do that.
"""

from typing import Any, NamedTuple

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


def update(
    launcher: _Launcher, reduced: Tensor, x: Tensor | None, ys: list[Tensor], adapters: Adapters, backward: bool
) -> None:
    """Fill `reduced` with the low-rank activations, and add the adapters' outputs to `ys`.

    In backward, `ys` are the outputs' gradients: fill `reduced` with the low-rank gradients, and add to the input's
    gradient `x`.
    """
    (count, tokens, widest), inputs, tiles = reduced.shape, adapters.a[0].shape[1], launcher.tiles
    args: list[Any] = [x, reduced, tokens, inputs]
    weights = 0
    for y, a, b, kept, scale in zip(ys, *adapters, strict=False):
        outputs, rank = b.shape
        args += y, a, b, kept, scale, outputs, rank
        weights += inputs * outputs
    args += [None, None, None, None, 0.0, 0, 0] * (plans.TOGETHER - count) + [widest, plans.padded(widest), backward]
    kernel, lanes, sizes = launcher.kernels._lora_update, 1 if backward else count, (tokens, widest, reduced.itemsize)
    reduce, expand = tiles.reduce, tiles.expand
    if tokens * weights < tiles.large_work or reduced.itemsize == 4:
        reduce = expand = tiles.few if _is_decoding(ys[0], tokens) else None
    if reduce is None or expand is None:
        plan, _ = plans.update(launcher.profile, tiles.update, lanes, *sizes)
        return launcher.launch(kernel, plan, *args, None, 1, 1, "whole", lanes, plan.stages)
    plan, terms = plans.update(launcher.profile, reduce, count, *sizes)
    partials = launcher.scratch((count, terms, tokens, widest))
    launcher.launch(kernel, plan, *args, partials, terms, terms, "reduce", count, plan.stages)
    plan, parts = plans.update(launcher.profile, expand, lanes, *sizes)
    return launcher.launch(kernel, plan, *args, partials, terms, parts, "expand", lanes, plan.stages)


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
