"""Linear layers whose adapters and gated activation run inside our own matmul, where that beats cuBLAS and a pass more.

Each public function returns None if it does not serve the call, and has then launched nothing.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.dispatch import LORA
from rooftile.ops.glu.launches import Activation
from rooftile.ops.lora import launches, plans
from rooftile.ops.lora.launches import Adapters
from rooftile.runtime import hopper, operators, tape
from rooftile.runtime.backends import Backend
from rooftile.runtime.hopper import COLS, DEPTH, described
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Plan, ceil_div

_Launcher = Launcher[plans.LoraTiles]
#: Some tensors of the layers' widths, and the adapters' low-rank activations or their gradient.
Results = tuple[tuple[Any, ...], Any]


class Gated(NamedTuple):
    """The gated activation whose result was a layer's input."""

    gate: Tensor
    up: Tensor
    activation: Activation
    #: Whether backward needs that result again.
    needs_product: bool


def outputs(
    backend: Backend, input: Tensor, weights: list[Tensor], adapters: Adapters, dtype: torch.dtype
) -> Results | None:
    """Return the outputs of layers that have no bias. `dtype` is that of the adapters' matmuls."""
    return _call(_outputs, backend, dtype, input, weights, adapters) if adapters.a else None


def gated_outputs(
    backend: Backend,
    input: Tensor,
    weights: list[Tensor],
    adapters: Adapters,
    dtype: torch.dtype,
    activation: Activation,
    keeps: bool,
) -> Results | None:
    """Return the gate, `up` and their activation. The first two are None unless they are kept."""
    return _call(_gated_outputs, backend, dtype, input, weights, adapters, activation, keeps)


def input_gradient(
    backend: Backend,
    reduced: Tensor | None,
    grads: list[Tensor],
    weights: list[Tensor],
    adapters: Adapters,
    gated: Gated | None = None,
) -> Results | None:
    """Return the input's gradient. With `gated`, return the activation or None, and the gate's and `up`'s gradients."""
    # Dropout masks an adapter's share of the gradient, which is then no product.
    if not weights or not (adapters.a or gated) or any(x is not None for x in adapters.kept):
        return None
    dtype = grads[0].dtype if reduced is None else reduced.dtype
    return _call(_input_gradient, backend, dtype, grads[0], weights, adapters, grads, gated)


def _call(
    function: Callable[..., Any], backend: Backend, dtype: torch.dtype, x: Tensor, weights: list[Tensor], *args: Any
) -> Results | None:
    if backend != "triton" or dtype != x.dtype or not operators.may_skip_dispatcher([x, *weights]) or not x.numel():
        return None
    launcher, rows = LORA.launcher(backend, x.device), x.numel() // x.shape[-1]
    if rows * sum(map(Tensor.numel, weights)) < launcher.tiles.large_work or not hopper.runs_on(launcher):
        return None
    results: Results | None = tape.call(function, launcher, (x, weights, *args))
    return results


def _outputs(launcher: _Launcher, x: Tensor, weights: list[Tensor], adapters: Adapters) -> Results | None:
    widths = [len(w) for w in weights]
    blocks, passes = sum(ceil_div(width, COLS) for width in widths), 2 * sum(widths[: len(adapters.a)]) / sum(widths)
    if not _suit(weights, x) or not (plan := _plan(launcher, x, sum(widths), blocks, x.shape[-1], passes)):
        return None
    ys = tuple(x.new_empty(*x.shape[:-1], width) for width in widths)
    reduced, narrow, expansion = _adapters_operands(launcher, x, ys, adapters, False)
    absent = [None] * (plans.TOGETHER - len(weights))
    operands = described(x), *[described(w, COLS) for w in weights], *absent, narrow, described(expansion, COLS)
    launcher.launch(_kernels()._adapted_outputs, plan, *operands, *map(described, ys), *absent)
    return ys, reduced


def _gated_outputs(
    launcher: _Launcher, x: Tensor, weights: list[Tensor], adapters: Adapters, activation: Activation, keeps: bool
) -> Results | None:
    width = len(weights[0])
    blocks, passes = ceil_div(width, COLS // 2), 2 - keeps + len(adapters.a)
    if not _suit(weights, x) or not (plan := _plan(launcher, x, 2 * width, blocks, x.shape[-1], passes)):
        return None
    ys = tuple(x.new_empty(*x.shape[:-1], width) if wanted else None for wanted in (keeps, keeps, True))
    reduced, narrow, expansion = _adapters_operands(launcher, x, ys[2:] * 2, adapters, False)
    operands = described(x), *[described(w, COLS // 2) for w in weights], narrow, described(expansion, COLS // 2)
    launcher.launch(_kernels()._gated_outputs, plan, *operands, *map(described, ys), _is_gelu(activation))
    return ys, reduced


def _input_gradient(
    launcher: _Launcher,
    like: Tensor,
    weights: list[Tensor],
    adapters: Adapters,
    grads: list[Tensor],
    gated: Gated | None,
) -> Results | None:
    width, depth, pair = weights[0].shape[1], sum(map(len, weights)), gated[:2] if gated else ()
    blocks, passes = ceil_div(width, COLS), 2 * (bool(adapters.a) + bool(gated) + len(weights) - 1)
    if not _suit(weights, *grads, *pair) or not (plan := _plan(launcher, like, width, blocks, depth, passes)):
        return None
    wanted = True, gated, gated and gated.needs_product
    out, d_up, product = (like.new_empty(*like.shape[:-1], width) if x else None for x in wanted)
    d_reduced, narrow, expansion = _adapters_operands(launcher, None, grads, adapters, True)
    terms = [x for g, w in zip(grads, weights, strict=True) for x in (described(g), described(w, DEPTH, COLS))]
    terms += [None, None] * (plans.TOGETHER - len(weights)) + [narrow, described(expansion, DEPTH, COLS)]
    ending = *map(described, (*(pair or (None, None)), out, d_up, product)), bool(gated and _is_gelu(gated.activation))
    launcher.launch(_kernels()._input_gradient, plan, *terms, *ending)
    return (product, out, d_up) if gated else (out,), d_reduced


def _kernels() -> Any:
    return import_module("rooftile.ops.lora.gluon")


def _suit(weights: list[Tensor], *others: Tensor) -> bool:
    return hopper.are_describable(others[0].dtype, *weights, *others) and all(len(w) % 8 == 0 for w in weights)


def _plan(launcher: _Launcher, x: Tensor, cols: int, blocks: int, depth: int, passes: float) -> Plan | None:
    """Return None unless saving this many passes over the result outweighs what our one size of tile wastes."""
    tiles, rows = launcher.tiles, x.shape[:-1].numel()
    if hopper.waste(launcher, rows, cols, blocks) > tiles.vendors_waste + passes * tiles.terms_in_a_pass / depth:
        return None
    return hopper.plan(launcher, ceil_div(rows, hopper.ROWS) * blocks)


def _is_gelu(activation: Activation) -> bool:
    assert activation.inner == activation.outer == 1
    return activation.function == "gelu"


def _adapters_operands(
    launcher: _Launcher, x: Tensor | None, ys: Any, adapters: Adapters, backward: bool
) -> tuple[Tensor | None, Any, Tensor | None]:
    """Return the low-rank activations or their gradient, a descriptor of the first operand, and the second operand."""
    if not adapters.a:
        return None, None, None
    reduced = launches.unfilled_reduced(ys[0], adapters, ys[0].dtype)
    narrow, expansion = launches.operands(launcher, reduced, x, ys, adapters, backward)
    return reduced, described(narrow), expansion
