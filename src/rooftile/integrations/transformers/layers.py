"""Norms and gated MLPs. One is patched only if its own forward, tried on the CPU, equals a formula that we have."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.blocks.mlp import can_recompute, glu_linear
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.deferred import Deferred, computed
from rooftile.integrations.transformers.forwards import Unsuited, agrees, install, require_own_forward, run_copy, sample
from rooftile.matmul.dense import Dense
from rooftile.ops.glu import reference as glu_reference
from rooftile.ops.glu.op import GEGLU, SWIGLU, geglu, swiglu
from rooftile.ops.norm import reference
from rooftile.ops.norm.op import add_rms_norm, rms_norm, rms_norm_and_input

# A row of each size: eps shows in the small ones, and a clamp in the large ones.
_SIZES = 1e-4, 1e-2, 1.0, 30.0, 1e3


def is_norm(module: Module) -> bool:
    return "Norm" in type(module).__name__ and not module._modules


def patch_norm(module: Module) -> str:
    require_own_forward(module, 1)
    eps_name = next((name for name in ("variance_epsilon", "eps") if type(getattr(module, name, None)) is float), None)
    weight = dict(module.named_parameters()).get("weight")
    if eps_name is None or weight is None or weight.dim() != 1 or len(module.state_dict()) != 1:
        raise Unsuited("it is not an RMS norm with one weight and an eps")
    x, w = sample(len(_SIZES), len(weight)) * _column(), sample(len(weight))
    trials = [(x.to(a), w.to(b)) for a, b in itertools.product([torch.float32, torch.bfloat16], repeat=2)]
    found = [run_copy(module, x, weight=w) for x, w in trials]
    for offset, casting in itertools.product([0.0, 1.0], ["llama", "gemma"]):
        expected = (
            reference.rms_norm(*trial, getattr(module, eps_name), offset=offset, casting=casting) for trial in trials
        )
        if all(map(agrees, found, expected)):
            install(module, norm_forward, eps_name, offset, casting)
            return f"rms_norm, {casting} casting" + ", offset 1" * int(offset)
    raise Unsuited("its results differ from every form of rms_norm")


def norm_forward(module: Any, eps_name: str, offset: float, casting: str, *args: Any, **kwargs: Any) -> Any:
    (x,) = *args, *kwargs.values()
    if not module.training:
        return type(module).forward(module, x.compute() if isinstance(x, Stream) else x)
    norm = Stream.normalize if isinstance(x, Stream) else rms_norm
    return norm(x, module.weight, getattr(module, eps_name), offset=offset, casting=casting)


class Stream(Deferred):
    """A layer's residual stream: `base + branch`, or `base` once that is added."""

    def __init__(self, base: Tensor, branch: Tensor | None = None) -> None:
        self.base, self.branch = base, branch

    def compute(self) -> Tensor:
        if self.branch is not None:
            self.base, self.branch = self.base + self.branch, None
        return self.base

    def normalize(self, *args: Any, **options: Any) -> Tensor:
        """Later uses go through the norm's second output, so that its backward kernel adds their gradient."""
        base, branch = self.base, self.branch
        if branch is None or branch.shape != base.shape or torch.result_type(base, branch) != base.dtype:
            normed, self.base = rms_norm_and_input(self.compute(), *args, **options)
        else:
            (normed, self.base), self.branch = add_rms_norm(base, branch, *args, **options), None
        return normed

    def __add__(self, other: Any) -> Any:
        return Stream(self.compute(), other) if type(other) is Tensor else self.compute() + computed(other)


def is_mlp(module: Module) -> bool:
    return hasattr(module, "down_proj") or type(module).__name__.endswith("MLP")


def patch_mlp(module: Module, recompute: bool) -> str:
    packed = "gate_up_proj" in module._modules
    names = ["gate_up_proj", "down_proj"] if packed else ["gate_proj", "up_proj", "down_proj"]
    if not all(name in module._modules for name in names):
        raise Unsuited("it has no gate, up and down projection modules")
    require_own_forward(module, 1)
    if any(name.split(".")[0] not in names for name in module.state_dict()):
        raise Unsuited("it has parameters beside its projections")
    gate_up, down, x = sample(32, 8), sample(8, 16), sample(1, len(_SIZES), 8) * _column()
    weights = [gate_up, down] if packed else [*gate_up.chunk(2), down]
    found = run_copy(module, x, **{name: _Projection(w) for name, w in zip(names, weights, strict=True)})
    for name in "swiglu", "geglu":
        if agrees(found, getattr(glu_reference, name)(*(x @ gate_up.T).chunk(2, -1)) @ down.T):
            install(module, mlp_forward, name, packed, recompute)
            return name
    raise Unsuited("its results differ from swiglu's and geglu's")


def mlp_forward(module: Any, activation: str, packed: bool, recompute: bool, *args: Tensor, **kwargs: Tensor) -> Any:
    """The projections are called as modules, so that adapters and hooks on them stay at work."""
    if not module.training:
        return type(module).forward(module, *args, **kwargs)
    (x,) = *args, *kwargs.values()
    gate, up = module.gate_up_proj(x).chunk(2, -1) if packed else (module.gate_proj(x), module.up_proj(x))
    if gate.dtype != up.dtype:
        gate, up = (y.to(torch.promote_types(gate.dtype, up.dtype)) for y in (gate, up))
    down = module.down_proj
    if recompute and forwards.is_plain_linear(down) and "forward" not in vars(down):
        kind = SWIGLU if activation == "swiglu" else GEGLU
        if can_recompute(gate, up, down.weight, kind):
            return glu_linear(gate, up, down.weight, down.bias, kind, Dense(gate.dtype))
    return down(swiglu(gate, up) if activation == "swiglu" else geglu(gate, up))


class _Projection(Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


def _column() -> Tensor:
    return torch.tensor(_SIZES, dtype=torch.float32, device="cpu")[:, None]
