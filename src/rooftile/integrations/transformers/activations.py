"""The patch for activation modules, in MLPs that have no gate or whose gating we do not fuse."""

from typing import Any, get_args

from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules
from rooftile.integrations.transformers import forwards, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.experts import ExpertsPatch
from rooftile.integrations.transformers.mlp import MlpPatch, is_activation
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.activation import reference
from rooftile.ops.activation.op import activate
from rooftile.ops.activation.reference import Name


class ActivationPatch(forwards.Patch):
    def __init__(self, module: Module, name: Name) -> None:
        super().__init__()
        self.note = self.name = name
        self.assumptions = Assumptions(module)

    def obstacle(self, module: Any) -> str | None:
        return self.assumptions.broken(module)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        if not self.applies(module) or not isinstance(x, Tensor):
            return self.original(module)(*args, **kwargs)
        self.activity.ran(self.name)
        return activate(x, self.name)


def read(module: Module) -> Name | Module:
    """Return the activation's name, or the module itself if it must be called."""
    patch = forwards.outermost(module)
    if not isinstance(patch, ActivationPatch) or _hooks.has_hooks(module) or patch.obstacle(module):
        return module
    patch.activity.ran(patch.name)
    return patch.name


def _probe(module: Module, request: Request) -> ActivationPatch | None:
    holders = request.holders_of(module)
    if holders and (forwards.find(holders[-1], MlpPatch) or forwards.find(holders[-1], ExpertsPatch)):
        return None
    trials.require_own_forward(module, arguments=1)
    x = trials.rows_of_every_scale(64)
    found = trials.run(trials.replica(module, {}).forward, x.clone())
    for name in get_args(Name):
        if trials.agrees(found, reference.activate(x, name)) and not _modules.parameters(module):
            return ActivationPatch(module, name)
    raise Unsuited("its results differ from relu_squared's and from each form of GELU")


RULE = Rule("mlp", is_activation, _probe, optional=True)
