"""The patch for a norm whose own forward equals one of our formulas."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules
from rooftile.integrations.transformers import forwards, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.forwards import Patch
from rooftile.integrations.transformers.norm_forms import NormForm, form_of
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.layer.engine import normalize
from rooftile.layer.recurrent.mixers import GatedNorm
from rooftile.layer.spec import Norm
from rooftile.ops.group_norm.op import group_norm
from rooftile.ops.norm.op import rms_norm
from rooftile.runtime import library


class NormPatch(Patch):
    def __init__(self, module: Module, form: NormForm) -> None:
        super().__init__()
        self.form, self.note = form, str(form)
        self.assumptions = Assumptions(module, ignoring=[str(form.eps), *form.parameters])
        #: Whether the norm's kernel can also do a residual addition.
        self.adds = form.op != "group_norm" and not form.gated
        self._autocast_dtypes: dict[tuple[Any, ...], torch.dtype] = {}

    def obstacle(self, module: Any) -> str | None:
        return self.assumptions.broken(module)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        (x, *gate), form = (*args, *kwargs.values()), self.form
        if not self.applies(module):
            return self.original(module)(*args, **kwargs)
        weight, eps = module.weight if "weight" in form.parameters else None, form.eps_of(module)
        if not self.adds and (obstacle := _why_not_on(x, gate, form, bool(args))):
            self.activity.fell_back(obstacle)
            return self.original(module)(*args, **kwargs)
        self.activity.ran(form.op)
        if form.op == "group_norm":
            return group_norm(x, module.num_groups, weight, module.bias, eps)
        dtype = self._dtype_under_autocast(module, weight, x, *gate[: form.gated])
        if form.op == "layer_norm":
            bias = module.bias if "bias" in form.parameters else None
            output = normalize(Norm(form.op, weight, bias, eps, form.offset, "", dtype == torch.float32), x)
        else:
            x = x if dtype in (None, form.rms_dtype(x.dtype, weight)) else library.widen(x)
            gated = gate[0] if form.gated else None
            output = rms_norm(x, weight, eps, offset=form.offset, casting=form.casting, gate=gated)
        return output if dtype is None else library.cast(output, dtype)

    def read(self, module: Any, like: Tensor) -> Norm | None:
        """Return the norm's spec, or None if the engine cannot take its weight or would return the wrong dtype."""
        form, parameters = self.form, _modules.parameters(module)
        # FSDP1 keeps parameters as plain attributes.
        tensors, device = parameters if "weight" in parameters else module.__dict__, like.device
        weight = tensors.get("weight") if "weight" in form.parameters else None
        bias = tensors.get("bias") if "bias" in form.parameters else None
        if weight is not None and not (forwards.is_whole(weight) and weight.device == device):
            return None
        kind, widens = device.type, False
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            usual = form.op == "layer_norm" or form.rms_dtype(like.dtype, weight) == like.dtype
        else:
            # Under autocast a norm may be given 16 bits or 32, whatever the hidden states have.
            narrow = torch.get_autocast_dtype(kind)
            dtype = self._dtype_of_a_row(module, weight, like, kind, narrow)
            widens = form.op == "layer_norm" and dtype == torch.float32
            usual = widens or dtype == (narrow if form.op == "layer_norm" else form.rms_dtype(narrow, weight))
        if not usual or form.op == "group_norm":
            return None
        self.activity.ran(form.op)
        return Norm(form.op, weight, bias, form.eps_of(module), form.offset, form.casting, widens)

    def read_gated(self, module: Any, like: Tensor) -> GatedNorm | None:
        """Return a gated norm's spec, for an input and a gate that a projection of `like` has computed."""
        form, weight = self.form, _modules.parameters(module).get("weight")
        if not form.gated or weight is None or not forwards.is_whole(weight) or weight.device != like.device:
            return None
        rows = like.new_empty((0, len(weight)), dtype=library.autocast_dtype(like))
        if self._dtype_under_autocast(module, weight, rows, rows) not in (None, form.rms_dtype(rows.dtype, weight)):
            return None
        self.activity.ran(form.op)
        return GatedNorm(weight, form.eps_of(module), form.offset, form.casting)

    def _dtype_of_a_row(self, module: Any, weight: Tensor | None, like: Tensor, kind: str, dtype: torch.dtype) -> Any:
        key = kind, dtype, None if weight is None else weight.dtype, dtype
        if torch.compiler.is_compiling() or key not in self._autocast_dtypes:
            shape = getattr(module, "normalized_shape", (8,)) if weight is None else weight.shape
            return self._dtype_under_autocast(module, weight, like.new_empty((1, *shape), dtype=dtype))
        return self._autocast_dtypes[key]

    def _dtype_under_autocast(self, module: Any, weight: Tensor | None, *inputs: Tensor) -> torch.dtype | None:
        """Return the dtype of the module's own result, or None if autocast is off.

        What autocast upcasts depends on the device and on PyTorch's release, so the module is tried on one row.
        """
        kind = inputs[0].device.type
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            return None
        key = kind, torch.get_autocast_dtype(kind), *[None if x is None else x.dtype for x in (weight, *inputs)]
        # A compiler tries the module as it traces, and leaves the unused result out of its graph.
        known = {} if torch.compiler.is_compiling() else self._autocast_dtypes
        if key not in known:
            with torch.no_grad():
                rows = [x.new_ones([1] * (x.dim() - 1) + [x.shape[-1]]) for x in inputs]
                known[key] = self.original(module)(*rows).dtype
        return known[key]


def _why_not_on(x: Any, gate: list[Any], form: NormForm, by_position: bool) -> str | None:
    if not form.gated:
        return None if type(x) is Tensor and x.is_contiguous() else "its channels lie last in memory"
    if not (by_position and gate and isinstance(gate[0], Tensor) and gate[0].shape == x.shape):
        return "it has no gate of its input's shape"
    return None


def read(module: Any, like: Tensor) -> Any:
    """Return a norm's spec for inputs like this one, or the module itself if the engine must call it."""
    patch = forwards.outermost(module)
    if not isinstance(patch, NormPatch) or not patch.adds or _hooks.has_hooks(module) or patch.obstacle(module):
        return module
    return patch.read(module, like) or module


def read_gated(module: Any, like: Tensor) -> Any:
    """Act as `read`, for a norm that takes a gate."""
    patch = forwards.outermost(module)
    if not isinstance(patch, NormPatch) or _hooks.has_hooks(module) or patch.obstacle(module):
        return module
    return patch.read_gated(module, like) or module


def is_norm(module: Module) -> bool:
    return "Norm" in type(module).__name__ and not _modules.children(module)


def _probe(module: Module, request: Request) -> NormPatch:
    trials.require_own_forward(module)
    return NormPatch(module, form_of(module, request))


RULE = Rule("norm", is_norm, _probe)
