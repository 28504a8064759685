"""A group's adapters take one launch in forward and two in backward. Their layers' own matmuls are cuBLAS's."""

from typing import Any, NamedTuple

from torch import Tensor

from rooftile.ops.lora import plans
from rooftile.runtime.launch import Launcher

_Launcher = Launcher[plans.Tiles]


class Adapters(NamedTuple):
    """Each list has an entry for each adapter. They belong to a group's first layers."""

    a: list[Tensor]
    b: list[Tensor]
    #: Like the input, and False where dropout hides it from the adapter.
    kept: list[Tensor | None]
    #: They include dropout's rescaling.
    scales: list[float]


class Sums(NamedTuple):
    """What the adapters' gradients are made of, beside the outputs' gradients."""

    input: Tensor | None
    reduced: Tensor
    d_reduced: Tensor


def update(
    launcher: _Launcher, reduced: Tensor, x: Tensor | None, ys: list[Tensor], adapters: Adapters, backward: bool
) -> None:
    """Fills `reduced`, and adds to the outputs `ys`. In backward those are gradients, and it adds to the input's."""
    count, tokens, widest = reduced.shape
    args: list[Any] = [x, reduced, tokens, adapters.a[0].shape[1]]
    for y, a, b, kept, scale in zip(ys, *adapters, strict=False):
        args += y, a, b, kept, scale, *b.shape
    args += [None, None, None, None, 0.0, 0, 0] * (plans.TOGETHER - count)
    lanes = 1 if backward else count
    plan = plans.update(launcher.profile, launcher.tiles.update, tokens, lanes, widest, reduced.itemsize)
    launcher.launch(
        launcher.kernels._lora_update, plan, *args, widest, plans.padded(widest), backward, lanes, plan.stages
    )


def gradients(launcher: _Launcher, out: list[Any], grads: list[Tensor], sums: Sums, adapters: Adapters) -> None:
    """`out` has each adapter's two gradients in turn, or None for one that is not needed."""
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
