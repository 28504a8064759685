"""Gated MLPs. One is patched only if its own forward equals `swiglu` or `geglu` between its projections."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.blocks.lora import gated_mlp_in_chunks
from rooftile.blocks.mlp import can_recompute, glu_linear
from rooftile.checkpointing import replay
from rooftile.integrations import _compat, peft
from rooftile.integrations.transformers import fp8, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.experts import is_experts
from rooftile.integrations.transformers.forwards import Patch, is_plain_linear
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.matmul.dense import Dense
from rooftile.matmul.recipe import Recipe
from rooftile.nn import Fp8Linear
from rooftile.ops import dispatch
from rooftile.ops.fp8.scaling import scaling
from rooftile.ops.glu import reference
from rooftile.ops.glu.op import ACTIVATIONS, Name, geglu, swiglu
from rooftile.ops.lora.group import Projection


class MlpPatch(Patch):
    """It calls the projections as modules, so that adapters and hooks on them stay at work."""

    def __init__(self, module: Module, op: Name, recompute: bool) -> None:
        super().__init__()
        self.note = self.op = op
        self.packed, self.recompute = "gate_up_proj" in projections(module), recompute
        self.assumptions = Assumptions(module, ignoring=projections(module))

    def obstacle(self, module: Any) -> str | None:
        return self.assumptions.broken(module)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(module):
            return self.original(module)(*args, **kwargs)
        self.activity.ran(self.op)
        (x,) = *args, *kwargs.values()
        children = _compat.children(module)
        layers = [children[name] for name in projections(module)]
        if (output := fp8.whole_mlp(layers, x, self.op)) is not None:
            return output
        if replay.current() and (output := self.in_chunks(module, x, peft.projections_on(x, layers))) is not None:
            return output
        gate, up = module.gate_up_proj(x).chunk(2, -1) if self.packed else (module.gate_proj(x), module.up_proj(x))
        if gate.dtype != up.dtype:
            gate, up = (y.to(torch.promote_types(gate.dtype, up.dtype)) for y in (gate, up))
        down, activation = module.down_proj, ACTIVATIONS[self.op]
        recipe = _recipe(down, gate) if self.recompute else None
        if recipe is not None and can_recompute(gate, up, down.weight, activation):
            return glu_linear(gate, up, down.weight, down.bias, activation, recipe)
        return down(swiglu(gate, up) if self.op == "swiglu" else geglu(gate, up))

    def in_chunks(self, module: Any, x: Tensor, layers: list[Projection] | str) -> Tensor | None:
        """Its result, if its layer is checkpointed and it can run over chunks of tokens."""
        if (current := replay.current()) is None:
            return None
        if isinstance(layers, str) or any(layer.scaling and layer.weight.requires_grad for layer in layers):
            reason = layers if isinstance(layers, str) else "its layers train in FP8, but not as one block"
            current.shortfalls.add(f"an MLP does not run in chunks: {reason}")
            return None
        down = module.down_proj
        return gated_mlp_in_chunks(current, x, layers, self.op, down.in_features, down.out_features)


def _recipe(layer: Any, input: Tensor) -> Recipe | None:
    """How the layer multiplies, if that is all that it does."""
    if is_plain_linear(layer, Fp8Linear):
        return scaling(layer.recipe, dispatch.select("fp8_linear", input), input.device, saves_weight=True)
    if not is_plain_linear(layer):
        return None
    if patch := fp8.active(layer):
        patch.activity.ran("fp8_linear")
        return patch.scaling_for(input)
    return Dense(input.dtype)


def projections(module: Module) -> list[str]:
    packed = "gate_up_proj" in _compat.children(module)
    return ["gate_up_proj", "down_proj"] if packed else ["gate_proj", "up_proj", "down_proj"]


def is_activation(module: Module) -> bool:
    name = type(module).__name__
    return ("GELU" in name or "ReLUSquared" in name) and not _compat.children(module)


def _match(module: Module) -> bool:
    return not is_experts(module) and (hasattr(module, "down_proj") or type(module).__name__.endswith("MLP"))


def _probe(module: Module, request: Request) -> MlpPatch | None:
    names = projections(module)
    if not all(name in _compat.children(module) for name in names):
        if any(map(is_activation, module.children())):
            return None
        raise Unsuited("it has no gate, up and down projection modules")
    trials.require_own_forward(module, arguments=1)
    others = [x for name, child in module.named_children() if name not in names for x in child.modules()]
    if any(request.shapes_of(x) or _compat.buffers(x) for x in (module, *others)):
        raise Unsuited("it has parameters beside its projections")
    gate_up, down, x = trials.sample(32, 8), trials.sample(8, 16), trials.rows_of_every_scale(8)[None]
    weights = [gate_up, down] if "gate_up_proj" in names else [*gate_up.chunk(2), down]
    stubs = {name: trials.Stub(partial(F.linear, weight=w)) for name, w in zip(names, weights, strict=True)}
    found = trials.run(trials.replica(module, stubs).forward, x)
    for op in ACTIVATIONS:
        if trials.agrees(found, getattr(reference, op)(*(x @ gate_up.T).chunk(2, -1)) @ down.T):
            return MlpPatch(module, op, request.recompute_activation)
    raise Unsuited("its results differ from swiglu's and geglu's")


RULE = Rule("mlp", _match, _probe)
