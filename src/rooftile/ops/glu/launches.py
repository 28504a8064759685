"""One kernel serves both activations, in both directions."""

from typing import Any

from torch import Tensor

from rooftile.runtime import layout, tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch, wanted


def glu_forward(
    kernels: Kernels, gate: Tensor, up: Tensor, activation: str, inner: float, outer: float, out: Tensor
) -> None:
    _run(kernels, gate, up, None, activation, inner, outer, out, None, None)


def glu_backward(
    kernels: Kernels, gate: Tensor, up: Tensor, grad: Tensor, activation: str, inner: float, outer: float,
    needs: list[bool], d_gate: Tensor, d_up: Tensor, out: Tensor,
) -> None:  # fmt: skip
    _run(kernels, gate, up, grad, activation, inner, outer, wanted(out), wanted(d_gate), wanted(d_up))


def _run(
    kernels: Kernels,
    gate: Tensor,
    up: Tensor,
    grad: Tensor | None,
    activation: str,
    inner: float,
    outer: float,
    *outputs: Tensor | None,
) -> None:
    tensors = gate, up, grad, *outputs
    if not (gate.is_contiguous() and up.is_contiguous()):
        return _launch(kernels, activation, inner, outer, *tensors)
    # As one row, any width gets wide loads and full tiles.
    flat = [None if x is None else x.reshape(-1) for x in tensors]
    for part in layout.flat_parts(gate.numel()):
        _launch(kernels, activation, inner, outer, *(None if x is None else x[part] for x in flat))


def _launch(kernels: Kernels, activation: str, inner: float, outer: float, *tensors: Any) -> None:
    gate, up, grad, *outputs = tensors
    profile, rows, width = profile_for(gate.device, kernels), gate.shape[:-1].numel(), gate.shape[-1]
    operands, vec = layout.strided(gate, up, grad)
    plan = tiling.tiled(profile, profile.elementwise, rows, width)
    launch(
        kernels._glu, plan, gate.device, *operands, rows, width, tiling.ceil_div(width, plan.block), inner, outer,
        *outputs, ACTIVATION=activation, VEC=vec,
    )  # fmt: skip
