"""LoRA. The patch is on the attention module or MLP that owns the layers, since adapters may come and go after it.

A gated MLP runs as one block. Any other owner runs its own code, in which each adapted layer runs ours. Those that the
code calls on its own input, as it does q, k and v, are computed together beforehand.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.blocks.lora import gated_mlp
from rooftile.integrations import _compat, peft
from rooftile.integrations.transformers import closures, forwards, mlp
from rooftile.integrations.transformers.attention import is_attention
from rooftile.integrations.transformers.experts import is_experts
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.lora.op import project
from rooftile.ops.lora.plans import TOGETHER


class LoraPatch(forwards.Patch):
    note = "lora_linear"

    def __init__(self, owner: Module) -> None:
        super().__init__()
        self.names = _linear_names(owner)
        self.input_name, called = closures.called_on_input(type(owner).forward)
        self.siblings = [name for name in called if name in self.names][:TOGETHER]
        self.dormant = not self.adapted(owner)

    def obstacle(self, owner: Any) -> str | None:
        found = (peft.projection_of(layer) for layer in self.adapted(owner).values())
        return next((reason for reason in found if isinstance(reason, str)), None)

    def forward(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapted = self.adapted(owner) if forwards.in_use(owner) else None
        if not adapted:
            return self.original(owner)(*args, **kwargs)
        x: Any = args[0] if args else kwargs.get(self.input_name)
        block = forwards.patch_behind(owner, self.previous)
        if isinstance(block, mlp.MlpPatch) and block.obstacle(owner) is None:
            children = _compat.children(owner)
            found = peft.projections_on(x, [children[name] for name in mlp.projections(owner)])
            if not isinstance(found, str):
                self.activity.ran("lora_linear")
                block.activity.ran(block.op)
                chunked = block.in_chunks(owner, x, found)
                return gated_mlp(x, found, block.op) if chunked is None else chunked
        patches = self.patch_layers(adapted)
        together = [name for name in self.siblings if name in patches]
        found = peft.projections_on(x, [adapted[name] for name in together]) if together else ""
        if not isinstance(found, str):
            self.activity.ran("lora_linear")
            for name, output in zip(together, project(x, found), strict=True):
                patches[name].ready = x, output
        try:
            return self.original(owner)(*args, **kwargs)
        finally:
            for name in together:
                patches[name].ready = None

    def adapted(self, owner: Module) -> dict[str, Module]:
        children = _compat.children(owner)
        return {name: children[name] for name in self.names if peft.is_adapted(children.get(name))}

    def patch_layers(self, adapted: dict[str, Module]) -> dict[str, "_LayerPatch"]:
        """Each layer's patch, which is installed if need be. That cannot be done while compiling."""
        patches = {}
        for name, layer in adapted.items():
            patch = forwards.find(layer, _LayerPatch)
            if patch is None and not torch.compiler.is_compiling():
                forwards.install(layer, patch := _LayerPatch(self.activity))
            if patch is None:
                self.activity.fell_back("its adapters were added after `patch`, and it has since run only compiled")
            else:
                patches[name] = patch
        return patches


class _LayerPatch(forwards.Patch):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity
        #: An input, and this layer's output for it.
        self.ready: tuple[Tensor, Tensor] | None = None

    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not forwards.in_use(layer):
            return self.original(layer)(*args, **kwargs)
        ready, self.ready = self.ready, None
        if ready is not None and args[0] is ready[0]:
            return ready[1]
        found = peft.projections_on(args[0], [layer])
        if isinstance(found, str):
            self.activity.fell_back(found)
            return self.original(layer)(*args)
        self.activity.ran("lora_linear")
        return project(args[0], found)[0]


def _linear_names(owner: Module) -> list[str]:
    children = _compat.children(owner).items()
    return [name for name, x in children if isinstance(x, torch.nn.Linear) or _has_adapters(x)]


def _has_adapters(child: Any) -> bool:
    return peft.is_adapted(child) and not (peft.wraps_parameter(child) and is_experts(child.get_base_layer()))


def _match(module: Module) -> bool:
    is_owner = type(module).__name__.endswith("Attention") or is_attention(module) or mlp.RULE.match(module)
    return is_owner and bool(_linear_names(module))


def _probe(owner: Module, request: Request) -> LoraPatch:
    if forwards.beneath_patches(owner) is not None:
        raise Unsuited("something else has replaced its forward")
    return LoraPatch(owner)


def _install(owner: Module, patch: LoraPatch) -> None:
    forwards.install(owner, patch)
    patch.patch_layers(patch.adapted(owner))


RULE = Rule("lora", _match, _probe, _install, optional=True)
