"""The patch for LoRA. It goes on the attention, mixer or MLP that owns the linear layers.

PEFT may add or remove adapters after `patch`, so the layers themselves may be replaced. The engine reads an owner's
layers through `read`. If the owner runs its own code, each adapted layer gets a patch that runs our op.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import closures, forwards, mixer_forms
from rooftile.integrations.transformers.experts import is_experts
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.linear.op import Linear, project


class LoraPatch(forwards.Patch):
    note = "lora_linear"

    def __init__(self, owner: Module) -> None:
        super().__init__()
        self.names = _linear_names(owner)
        self.dormant = not self.adapted(owner)

    def obstacle(self, owner: Any) -> str | None:
        found = (peft.projection_of(layer) for layer in self.adapted(owner))
        return next((reason for reason in found if isinstance(reason, str)), None)

    def forward(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if forwards.in_use(owner):
            self.patch_layers(self.adapted(owner))
        return self.original(owner)(*args, **kwargs)

    def adapted(self, owner: Module) -> list[Module]:
        children = _modules.children(owner)
        return [children[name] for name in self.names if peft.is_adapted(children.get(name))]

    def patch_layers(self, layers: list[Module]) -> None:
        """Give each layer its patch, unless it has one. That cannot be done while compiling."""
        for layer in layers:
            if forwards.find(layer, _LayerPatch) is not None:
                continue
            if torch.compiler.is_compiling():
                self.activity.fell_back("its adapters were added after `patch`, and it has since run only compiled")
            else:
                forwards.install(layer, _LayerPatch(self.activity))


class _LayerPatch(forwards.Patch):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity

    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not forwards.in_use(layer):
            return self.original(layer)(*args, **kwargs)
        found = peft.projection_on(args[0], layer)
        if isinstance(found, str):
            self.activity.fell_back(found)
            return self.original(layer)(*args)
        self.activity.ran("lora_linear")
        return project(args[0], [found])[0]


def read(owner: Module, names: Sequence[str], like: Tensor, under: Module | None = None) -> tuple[Linear, ...]:
    """Describe the named linear layers for an input like this one. A layer that we cannot describe stays a module.

    If the owner has no `LoraPatch` of its own, `under` is the module whose patch to use.
    """
    children, patch = _modules.children(owner), forwards.find(owner if under is None else under, LoraPatch)
    modules, any_fused = [children[name] for name in names], False
    layers: list[Any] = []
    for module, found in zip(modules, peft.projections_on(like, modules), strict=True):
        adapted, readable = peft.is_adapted(module), not isinstance(found, str)
        if adapted and patch is not None and not readable:
            # The layer's own patch says why, when it is called.
            patch.patch_layers([module])
        any_fused |= adapted and readable
        layers.append(found if readable and not (adapted and patch is None) else module)
    if any_fused and patch is not None:
        patch.activity.ran("lora_linear")
    return tuple(layers)


def _linear_names(owner: Module) -> list[str]:
    children = _modules.children(owner).items()
    return [name for name, x in children if isinstance(x, torch.nn.Linear) or _has_adapters(x)]


def _has_adapters(child: Any) -> bool:
    return peft.is_adapted(child) and not (peft.wraps_parameter(child) and is_experts(child.get_base_layer()))


def _match(module: Module) -> bool:
    name = type(module).__name__
    attends = name.endswith("Attention") or "ALL_ATTENTION_FUNCTIONS" in closures.names_in(type(module).forward)
    is_mlp = not is_experts(module) and (hasattr(module, "down_proj") or name.endswith("MLP"))
    return (attends or is_mlp or mixer_forms.guessed_form(module) is not None) and bool(_linear_names(module))


def _probe(owner: Module, request: Request) -> LoraPatch:
    if forwards.beneath_patches(owner) is not None:
        raise Unsuited("something else has replaced its forward")
    return LoraPatch(owner)


def _install(owner: Module, patch: LoraPatch) -> None:
    forwards.install(owner, patch)
    patch.patch_layers(patch.adapted(owner))


RULE = Rule("lora", _match, _probe, _install, optional=True)
