"""LoRA on experts.

PEFT wraps the experts module once for each stacked weight, and each wrapper adds B @ A to every expert on each call.
Our patch on the outermost wrapper passes all the adapters to `moe` instead.
"""

from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import experts, forwards
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.ops.moe.stack import Lora


class _OwnerPatch(forwards.Patch):
    """The patch for the experts' parent module, since PEFT may add or remove its wrappers after `patch`."""

    note = "moe"

    def __init__(self, owner: Module, name: str) -> None:
        super().__init__()
        self.name = name
        self.dormant = not peft.wraps_parameter(_modules.children(owner)[name])

    def forward(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.patch_wrapper(owner)
        return self.original(owner)(*args, **kwargs)

    def patch_wrapper(self, owner: Module) -> None:
        wrapper = _modules.children(owner).get(self.name)
        if wrapper is None or not peft.wraps_parameter(wrapper) or forwards.find(wrapper, _WrapperPatch):
            return
        if torch.compiler.is_compiling():
            self.activity.fell_back("its adapters were added after `patch`, and it has since run only compiled")
        else:
            forwards.install(wrapper, _WrapperPatch(self.activity))


class _WrapperPatch(forwards.Patch):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity

    def forward(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = wrapper.get_base_layer()
        if not forwards.in_use(module):
            return self.original(wrapper)(*args, **kwargs)
        found = _adapters(wrapper, module, args[0]) if len(args) == 3 and not kwargs else "it is given keywords"
        if isinstance(found, str):
            self.activity.fell_back(found)
            return self.original(wrapper)(*args, **kwargs)
        self.activity.ran("moe")
        return experts.run(module, found, *args)


def _adapters(wrapper: Any, module: Any, hidden: Any) -> dict[str, Lora] | str:
    """Return the active adapters by their weights' names, or the reason why the wrappers must run their own code."""
    patch = forwards.outermost(module)
    if not isinstance(patch, experts.ExpertsPatch) or not forwards.runs_own_forward(module):
        return "a hook or another forward watches its experts"
    if obstacle := patch.obstacle(module) or experts.why_not(module, hidden):
        return obstacle
    found = {}
    while wrapper is not module:
        factors = peft.factors_of(wrapper)
        if isinstance(factors, str):
            return factors
        if factors is not None:
            if wrapper.parameter_name not in experts.stack_names(module) or wrapper.parameter_name in found:
                return "an adapter is on a bias, or two are on one weight"
            left, right, scale = factors
            found[wrapper.parameter_name] = (left.mT, right.mT, scale) if module.is_transposed else (right, left, scale)
        wrapper = wrapper.base_layer
    return found


def _experts_name(owner: Module) -> str | None:
    for name, child in _modules.children(owner).items():
        if forwards.find(child.get_base_layer() if peft.wraps_parameter(child) else child, experts.ExpertsPatch):
            return name
    return None


def _match(module: Module) -> bool:
    return not peft.is_adapted(module) and _experts_name(module) is not None


def _probe(owner: Module, request: Request) -> _OwnerPatch:
    return _OwnerPatch(owner, str(_experts_name(owner)))


def _install(owner: Module, patch: _OwnerPatch) -> None:
    forwards.install(owner, patch)
    patch.patch_wrapper(owner)


RULE = Rule("lora", _match, _probe, _install, optional=True)
