"""Linear layers whose adapters and gated activation run inside our own matmul, where that beats cuBLAS and a pass more.

Each function returns None if it does not serve the call, and has then launched nothing.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.matmul import dense
from rooftile.ops.dispatch import LORA
from rooftile.ops.glu.launches import Activation
from rooftile.ops.lora import launches, plans
from rooftile.ops.lora.launches import Adapters
from rooftile.runtime import hopper, operators
from rooftile.runtime.backends import Backend
from rooftile.runtime.hopper import COLS, DEPTH, described
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import ceil_div


class Gated(NamedTuple):
    """The gated activation whose result was a layer's input."""

    gate: Tensor
    up: Tensor
    activation: Activation
    #: Whether backward needs that result again.
    needs_product: bool


def outputs(
    backend: Backend, input: Tensor, weights: list[Tensor], adapters: Adapters, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor] | None:
    """Return the outputs of layers that have no bias, and the adapters' low-rank activations in `dtype`."""
    if not adapters.a or (launcher := _launcher_for(backend, input, weights, dtype)) is None:
        return None
    x, widths = dense.as_rows(input), [w.shape[0] for w in weights]
    blocks, passes = sum([ceil_div(n, COLS) for n in widths]), 2 * sum(widths[: len(adapters.a)]) / sum(widths)
    if not _pays(launcher, x, sum(widths), blocks, x.shape[1], passes) or not _suit(x, weights, x):
        return None
    ys = [x.new_empty(*input.shape[:-1], width) for width in widths]
    reduced, narrow, expansion = _adapters_operands(launcher, x, ys, adapters, False)
    absent = [None] * (plans.TOGETHER - len(weights))
    operands = described(x), *[described(w, COLS) for w in weights], *absent, narrow, described(expansion, COLS)
    results = *[described(dense.as_rows(y)) for y in ys], *absent
    launcher.launch(_kernels()._adapted_outputs, _plan(launcher, x, blocks), *operands, *results)
    return ys, reduced


def gated_outputs(
    backend: Backend,
    input: Tensor,
    weights: list[Tensor],
    adapters: Adapters,
    dtype: torch.dtype,
    activation: Activation,
    keeps: bool,
) -> tuple[list[Any], Tensor | None] | None:
    """Return the gate, `up` and their activation, and the low-rank activations. The first two are None unless kept."""
    if (launcher := _launcher_for(backend, input, weights, dtype)) is None:
        return None
    x, width = dense.as_rows(input), weights[0].shape[0]
    blocks, passes = ceil_div(width, COLS // 2), 2 - keeps + len(adapters.a)
    if not _pays(launcher, x, 2 * width, blocks, x.shape[1], passes) or not _suit(x, weights, x):
        return None
    ys = [x.new_empty(*input.shape[:-1], width) if wanted else None for wanted in (keeps, keeps, True)]
    reduced, narrow, expansion = _adapters_operands(launcher, x, [ys[2]] * 2, adapters, False)
    operands = described(x), *[described(w, COLS // 2) for w in weights], narrow, described(expansion, COLS // 2)
    results = [None if y is None else described(dense.as_rows(y)) for y in ys]
    launcher.launch(_kernels()._gated_outputs, _plan(launcher, x, blocks), *operands, *results, _is_gelu(activation))
    return ys, reduced


def input_gradient(
    backend: Backend,
    reduced: Tensor | None,
    grads: list[Tensor],
    weights: list[Tensor],
    adapters: Adapters,
    gated: Gated | None = None,
) -> tuple[list[Any], Tensor | None] | None:
    """Return a list of the input's gradient, and the gradient of the low-rank activations.

    With `gated`, the list holds the activation's result or None, and then the gradients of the gate and of `up`.
    """
    dtype = grads[0].dtype if reduced is None else reduced.dtype
    # Dropout masks an adapter's share of the gradient, which is then no product.
    if not weights or any(x is not None for x in adapters.kept) or not (adapters.a or gated):
        return None
    if (launcher := _launcher_for(backend, grads[0], weights, dtype)) is None:
        return None
    rows, width = [dense.as_rows(x) for x in grads], weights[0].shape[1]
    sides: list[Any] = [] if gated is None else [dense.as_rows(gated.gate), dense.as_rows(gated.up)]
    blocks, passes = ceil_div(width, COLS), 2 * (bool(adapters.a) + bool(sides) + len(weights) - 1)
    if not _pays(launcher, rows[0], width, blocks, sum([x.shape[1] for x in rows]), passes):
        return None
    if not _suit(rows[0], weights, *rows, *sides):
        return None
    wanted = True, bool(gated), bool(gated and gated.needs_product)
    results = [grads[0].new_empty(*grads[0].shape[:-1], width) if x else None for x in wanted]
    d_reduced, narrow, expansion = _adapters_operands(launcher, None, grads, adapters, True)
    terms = [x for g, w in zip(rows, weights, strict=True) for x in (described(g), described(w, DEPTH, COLS))]
    terms += [None, None] * (plans.TOGETHER - len(weights)) + [narrow, described(expansion, DEPTH, COLS)]
    ending = (
        *map(described, sides or [None, None]),
        *[None if x is None else described(dense.as_rows(x)) for x in results],
    )
    is_gelu = gated is not None and _is_gelu(gated.activation)
    launcher.launch(_kernels()._input_gradient, _plan(launcher, rows[0], blocks), *terms, *ending, is_gelu)
    return [results[2], *results[:2]] if gated else results[:1], d_reduced


def _kernels() -> Any:
    return import_module("rooftile.ops.lora.gluon")


def _launcher_for(
    backend: Backend, x: Tensor, weights: list[Tensor], adapter_dtype: torch.dtype
) -> Launcher[plans.LoraTiles] | None:
    if backend != "triton" or adapter_dtype != x.dtype or not operators.may_skip_dispatcher([x, *weights]):
        return None
    return launcher if hopper.runs_on(launcher := LORA.launcher(backend, x.device)) else None


def _pays(launcher: Launcher[plans.LoraTiles], x: Tensor, cols: int, blocks: int, depth: int, passes: float) -> bool:
    """Whether saving this many passes over the result outweighs what our one size of tile wastes."""
    tiles, rows = launcher.tiles, x.shape[0]
    if rows * cols * depth < max(1, tiles.large_work):
        return False
    return hopper.waste(launcher, rows, cols, blocks) <= tiles.vendors_waste + passes * tiles.terms_in_a_pass / depth


def _suit(like: Tensor, weights: list[Tensor], *others: Tensor) -> bool:
    return hopper.are_describable(like.dtype, *weights, *others) and all(len(w) % 8 == 0 for w in weights)


def _plan(launcher: Launcher[Any], x: Tensor, blocks: int) -> Any:
    return hopper.plan(launcher, ceil_div(x.shape[0], hopper.ROWS) * blocks)


def _is_gelu(activation: Activation) -> bool:
    assert activation.inner == activation.outer == 1
    return activation.function == "gelu"


def _adapters_operands(
    launcher: Launcher[plans.LoraTiles], x: Tensor | None, ys: list[Any], adapters: Adapters, backward: bool
) -> tuple[Any, Any, Tensor | None]:
    """Return the low-rank activations or their gradient, a descriptor of the first operand, and the second operand."""
    if not adapters.a:
        return None, None, None
    reduced = launches.unfilled_reduced(ys[0], adapters, ys[0].dtype)
    narrow, expansion = launches.operands(launcher, reduced, x, ys, adapters, backward)
    return reduced, described(narrow), expansion
