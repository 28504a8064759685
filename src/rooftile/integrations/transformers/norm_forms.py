"""The formulas that models' norms have, and finding out which one a module has."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import trials
from rooftile.integrations.transformers.rule import Request, Unsuited
from rooftile.ops.layer_norm import reference as layer
from rooftile.ops.norm import reference as rms

_EPS_NAMES = "variance_epsilon", "eps", "epsilon"
# Some norms hard-code their eps, so these values are tried.
_USUAL_EPS = 1e-5, 1e-6
_DTYPES = torch.float32, torch.bfloat16


class NormForm(NamedTuple):
    op: Literal["rms_norm", "layer_norm", "group_norm"]
    #: The name of the attribute that holds eps, or eps itself.
    eps: str | float
    #: Which of "weight" and "bias" the module has.
    parameters: tuple[str, ...]
    offset: float = 0.0
    casting: str = "llama"
    gated: bool = False

    def __str__(self) -> str:
        casting = [f"{self.casting} casting"] * (self.op == "rms_norm" and bool(self.parameters))
        return ", ".join([self.op, *casting, *["offset 1"] * bool(self.offset), *["gated"] * self.gated])

    def eps_of(self, module: Module) -> Any:
        return getattr(module, self.eps) if isinstance(self.eps, str) else self.eps

    def rms_dtype(self, dtype: torch.dtype, weight: Tensor | None) -> torch.dtype:
        """Return the dtype that our `rms_norm` gives in this form."""
        promotes = self.casting == "llama" and not self.gated
        return torch.promote_types(dtype, weight.dtype) if promotes and weight is not None else dtype

    def reference(self, module: Module, parameters: dict[str, Tensor], x: Tensor, gate: Tensor | None = None) -> Tensor:
        weight, eps = parameters.get("weight"), self.eps_of(module)
        if self.op == "rms_norm":
            return rms.rms_norm(x, weight, eps, offset=self.offset, casting=self.casting, gate=gate)
        return layer.layer_norm(x, None if weight is None else weight + self.offset, parameters.get("bias"), eps)


def form_of(module: Any, request: Request) -> NormForm:
    shapes = request.shapes_of(module)
    if type(module).forward is torch.nn.GroupNorm.forward:
        return NormForm("group_norm", "eps", tuple(shapes))
    sizes = {*shapes.values(), *([tuple(module.normalized_shape)] if isinstance(module, torch.nn.LayerNorm) else [])}
    if (
        shapes.keys() - {"weight", "bias"}
        or list(module.buffers())
        or len(sizes) > 1
        or any(len(x) != 1 for x in sizes)
    ):
        raise Unsuited("it has other tensors than a weight and a bias as wide as its rows")
    arguments = list(inspect.signature(type(module).forward).parameters)[2:]
    if arguments not in ([], ["gate"]):
        raise Unsuited("its forward takes further arguments")
    # If nothing tells the width, a prime width is tried, which exposes a norm that works on groups of channels.
    widths = sizes.pop() if sizes else tuple(getattr(module, "normalized_shape", None) or (37, 64))
    cases = [case for width in widths for case in _cases(module, tuple(shapes), width, bool(arguments))]
    for form in _candidates(module, tuple(shapes), bool(arguments)):
        if all(_agrees(form, module, case) for case in cases):
            return form
    raise Unsuited("its results differ from every form of rms_norm and layer_norm")


class _Case(NamedTuple):
    parameters: dict[str, Tensor]
    inputs: list[Tensor]
    #: The module's own result, or None if it refuses parameters of another dtype than its input's.
    found: Any


def _cases(module: Module, names: tuple[str, ...], width: int, gated: bool) -> Iterator[_Case]:
    for x_dtype, dtype in itertools.product(_DTYPES, repeat=2):
        parameters = {name: row.to(dtype) for name, row in zip(names, trials.sample(2, width), strict=False)}
        inputs = [trials.rows_of_every_scale(width).to(x_dtype), 3 * trials.sample(6, width)[1:].to(x_dtype)]
        inputs, found = inputs[: 1 + gated], None
        with suppress(*[Unsuited] * (x_dtype != dtype)):
            found = trials.run(trials.replica(module, parameters).forward, *inputs)
        yield _Case(parameters, inputs, found)


def _agrees(form: NormForm, module: Module, case: _Case) -> bool:
    if (found := case.found) is None:
        return True
    expected = trials.run(form.reference, module, case.parameters, *case.inputs)
    in_fp32 = all(x.dtype == torch.float32 for x in (*case.inputs, *case.parameters.values()))
    if in_fp32 or (form.op == "rms_norm" and not form.gated):
        return trials.agrees(found, expected)
    # Layer norms and gated norms round at various places, and our kernels round once. So in 16 bits, only the shape and
    # the dtype are compared.
    return isinstance(found, Tensor) and (found.shape, found.dtype) == (expected.shape, expected.dtype)


def _candidates(module: Module, parameters: tuple[str, ...], gated: bool) -> Iterator[NormForm]:
    named = [name for name in _EPS_NAMES if type(getattr(module, name, None)) is float]
    settings: list[str | float] = [*named[:1]] if named or hasattr(module, "eps") else [*_USUAL_EPS]
    for eps, offset in itertools.product(settings, [0.0, 1.0][: 1 + ("weight" in parameters)]):
        if "bias" not in parameters:
            yield from (NormForm("rms_norm", eps, parameters, offset, casting, gated) for casting in ("llama", "gemma"))
        if not gated:
            yield NormForm("layer_norm", eps, parameters, offset)
