"""The patch for a gated MLP whose own forward equals `swiglu` or `geglu` between its projections."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.checkpointing import replay
from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import lora, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.experts import is_experts
from rooftile.integrations.transformers.forwards import Patch
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.layer.spec import is_closed
from rooftile.ops.glu import reference
from rooftile.ops.glu.op import ACTIVATIONS, Name

_NAMES = ["gate_up_proj", "down_proj"], ["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]


class MlpPatch(Patch):
    """Runs the fused MLP. A projection that we cannot describe is called as a module, so its hooks and adapters run."""

    def __init__(self, module: Module, op: Name, keeps_product: bool) -> None:
        super().__init__()
        self.note = self.op = op
        self.names, self.keeps_product = projections(module), keeps_product
        self.assumptions = Assumptions(module, ignoring=self.names)

    def obstacle(self, module: Any) -> str | None:
        return self.assumptions.broken(module)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(module):
            return self.original(module)(*args, **kwargs)
        (x,) = *args, *kwargs.values()
        mlp, current = self._read(module, x), replay.current()
        if current is not None and not current.only_input and not is_closed(mlp):
            current.shortfalls.add("an MLP does not run in chunks: a projection has a hook, or is of another kind")
        return run_mlp(mlp, x)

    def read(self, module: Any, like: Tensor) -> Mlp | str:
        """Return the MLP's spec, or a reason if the module has changed or a projection must be called as a module."""
        found = self.obstacle(module) or self._read(module, like)
        return found if isinstance(found, str) or is_closed(found) else "it calls a projection"

    def _read(self, module: Any, like: Tensor) -> Mlp:
        self.activity.ran(self.op)
        return Mlp(lora.read(module, self.names, like), self.op, self.keeps_product)


def projections(module: Module) -> list[str]:
    """Guess the names of the gate and up projections, combined or separate, and of the down projection."""
    return next((x for x in _NAMES if _modules.children(module).keys() >= {*x}), _NAMES[1])


def is_activation(module: Module) -> bool:
    name = type(module).__name__
    return ("GELU" in name or "ReLUSquared" in name) and not _modules.children(module)


def _match(module: Module) -> bool:
    return not is_experts(module) and (hasattr(module, "down_proj") or type(module).__name__.endswith("MLP"))


def _probe(module: Module, request: Request) -> MlpPatch | None:
    names = projections(module)
    if not all(name in _modules.children(module) for name in names):
        if any(map(is_activation, module.children())):
            return None
        raise Unsuited("it has no gate, up and down projection modules")
    trials.require_own_forward(module, arguments=1)
    others = [x for name, child in module.named_children() if name not in names for x in child.modules()]
    if any(request.shapes_of(x) or _modules.buffers(x) for x in (module, *others)):
        raise Unsuited("it has parameters beside its projections")
    gate_up, down, x = trials.sample(32, 8), trials.sample(8, 16), trials.rows_of_every_scale(8)[None]
    weights = [gate_up, down] if "gate_up_proj" in names else [*gate_up.chunk(2), down]
    stubs = {name: trials.Stub(partial(F.linear, weight=w)) for name, w in zip(names, weights, strict=True)}
    found = trials.run(trials.replica(module, stubs).forward, x)
    for op in ACTIVATIONS:
        if trials.agrees(found, getattr(reference, op)(*(x @ gate_up.T).chunk(2, -1)) @ down.T):
            return MlpPatch(module, op, request.checkpoint != "mlp")
    raise Unsuited("its results differ from swiglu's and geglu's")


RULE = Rule("mlp", _match, _probe)
