"""The patch for an experts module, which works through transformers' experts interface.

During a call the module sees a config that names our function. Our function therefore runs inside any wrapper of the
module's forward, such as expert parallelism's, and gets that rank's own weights.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _transformers
from rooftile.integrations.transformers import closures, forwards, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.config_view import NAME, ConfigView
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops import dispatch
from rooftile.ops.moe import activation, fp8, reference
from rooftile.ops.moe.activation import ExpertActivation, Gating
from rooftile.ops.moe.op import moe, rows_at_once
from rooftile.ops.moe.packed import PackedStack
from rooftile.ops.moe.stack import Lora
from rooftile.runtime import checks, library

_REPLACED = None, "eager", "auto", "grouped_mm", "batched_mm"
# These attributes may change after `patch`: they are read on each call, or sharding changes them harmlessly.
_NOT_ASSUMED = "config", "num_experts", "gate_up_proj", "up_proj", "down_proj"
_PLAIN = Tensor, torch.nn.Parameter


class ExpertsPatch(forwards.Patch):
    note = "moe"

    def __init__(self, experts: Module, gating: Gating, request: Request) -> None:
        super().__init__()
        self.gating, self.gains_from_fp8 = gating, False
        if request.fp8 is not None:
            self.gains_from_fp8 = fp8.is_large_enough(*request.shapes_of(experts)["down_proj"][1:])
            in_fp8 = f"moe, in FP8 from {fp8.FEWEST_ROWS} tokens an expert on"
            self.note = in_fp8 if self.gains_from_fp8 else "moe, in 16 bits, since FP8 gains nothing at its sizes"
        self.assumptions = Assumptions(experts, ignoring=_NOT_ASSUMED, methods=[_transformers.APPLY_GATE])

    def obstacle(self, experts: Any) -> str | None:
        name = getattr(experts.config, _transformers.EXPERTS_IMPLEMENTATION)
        return self.assumptions.broken(experts) if name in _REPLACED else f"it runs {name}"

    def forward(self, experts: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(experts):
            return self.original(experts)(*args, **kwargs)
        if self.previous is None:
            # If nothing wraps the forward, there is no need to go through the config, which compilers cannot follow.
            return experts_function(experts, *args, **kwargs)
        _interface().register(NAME, experts_function)
        view = experts.config = _naming(experts.config, NAME)
        try:
            return self.original(experts)(*args, **kwargs)
        finally:
            experts.config = view.own


def experts_function(experts: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the experts for transformers' interface. Models differ in the names of the three arguments."""
    hidden, ids, weights = *args, *kwargs.values()
    obstacle = why_not(experts, hidden)
    if obstacle is None:
        return run(experts, {}, hidden, ids, weights)
    _patch_of(experts).activity.fell_back(obstacle)
    if isinstance(experts.config, ConfigView):
        experts.config = experts.config.own
    return type(experts).forward(experts, *args, **kwargs)


def run(experts: Any, adapters: dict[str, Lora], hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Run `moe` on the module's weights. `adapters` is keyed by the names of the stacked weights."""
    patch, (first, second) = _patch_of(experts), stack_names(experts)
    operands = _operands(experts, patch.gating)
    if patch.gains_from_fp8 and experts.training:
        weight = operands["gate_up_weight"]
        operands["fp8"] = rows_at_once(ids, weight) >= fp8.FEWEST_ROWS * weight.shape[0]
    patch.activity.ran("moe in FP8" if operands.get("fp8") else "moe")
    result = moe(hidden, ids, weights, **operands, gate_up_lora=adapters.get(first), down_lora=adapters.get(second))
    return library.cast(result, hidden.dtype)


def _patch_of(experts: Any) -> ExpertsPatch:
    patch = forwards.find(experts, ExpertsPatch)
    assert patch is not None
    return patch


def why_not(experts: Any, hidden: Tensor) -> str | None:
    """Say why `moe` cannot take this input and the module's current weights, or return None."""
    for name in _parameter_names(experts):
        x = getattr(experts, name)
        if type(x) not in (*_PLAIN, PackedStack) or type(hidden) not in _PLAIN or x.dtype not in checks.FLOATS:
            return "its weights or its input are sharded or quantised"
        if library.autocast_dtype(x) != library.autocast_dtype(hidden) or x.device != hidden.device:
            return "its weights have another dtype than its input, or lie on another device"
    if not hidden.is_cpu and dispatch.select("moe", hidden) == "torch":
        return "our kernels do not run on these tensors"
    return None


def stack_names(experts: Any) -> list[str]:
    return ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]


def _parameter_names(experts: Any) -> list[str]:
    return [name + suffix for suffix in ["", "_bias"][: 1 + experts.has_bias] for name in stack_names(experts)]


def _operands(experts: Any, gating: Gating) -> dict[str, Any]:
    first, second, *biases = (getattr(experts, name) for name in _parameter_names(experts))
    stacks = [first.mT, second.mT] if experts.is_transposed else [first, second]
    names = "gate_up_weight", "down_weight", "gate_up_bias", "down_bias"
    operands: dict[str, Any] = dict(zip(names, stacks + biases, strict=False))
    return operands | {"activation": gating.activation, "interleaved": gating.interleaved}


def _naming(config: Any, implementation: str) -> ConfigView:
    return ConfigView(config, **{_transformers.EXPERTS_IMPLEMENTATION: implementation})


def _interface() -> Any:
    """Return transformers' experts interface. It is imported late, since rooftile does not need transformers."""
    from transformers.integrations.moe import ExpertsInterface

    return ExpertsInterface


def uses_interface(module: Module) -> bool:
    return "is_concatenated" in vars(module)


def is_experts(module: Module) -> bool:
    return uses_interface(module) or type(module).__name__.endswith("Experts")


def _probe(experts: Any, request: Request) -> ExpertsPatch:
    interface = closures.captured(type(experts).forward).get(_transformers.EXPERTS_INTERFACE)
    if interface is None or type(interface) is not _interface():
        raise Unsuited("it does not use transformers' experts interface")
    wrapper = forwards.foreign_forward(experts)
    if wrapper is not None and not getattr(wrapper, "__module__", "").startswith("transformers.distributed."):
        raise Unsuited("something else has replaced its forward")
    if getattr(experts, "has_post_expert_norm", False):
        raise Unsuited("each expert has a norm after it")
    if {*request.shapes_of(experts), *dict(experts.named_parameters())} != set(_parameter_names(experts)):
        raise Unsuited("it has other parameters than its two projections'")
    replica, x = _small_replica(experts), trials.rows_of_every_scale(8)
    routing = trials.sample(len(x), 3).topk(2).indices, trials.sample(len(x), 2)
    found = trials.run(replica.forward, x, *routing)
    for gating in _candidates(experts):
        expected = trials.run(reference.moe, x, *routing, **_operands(replica, gating))
        # The module's own loop and transformers' faster functions must both be this formula.
        if trials.agrees(found, expected) and (not experts.has_gate or _gates_so(replica, gating)):
            return ExpertsPatch(experts, gating, request)
    raise Unsuited("its activation is none that moe has")


def _small_replica(experts: Any) -> Any:
    """Return a copy that runs the model's own loop, with 3 experts of hidden size 8 and intermediate size 16."""
    width = 32 if experts.has_gate else 16
    stacks = [trials.sample(3, width, 8), trials.sample(3, 8, 16)]
    parameters = [x.mT if experts.is_transposed else x for x in stacks] + [trials.sample(3, width), trials.sample(3, 8)]
    replica = trials.replica(experts, dict(zip(_parameter_names(experts), parameters, strict=False)))
    replica.config, replica.num_experts = _naming(experts.config, "eager"), 3
    return replica


def _gates_so(replica: Any, gating: Gating) -> bool:
    x = trials.rows_of_every_scale(32)
    return trials.agrees(trials.run(getattr(replica, _transformers.APPLY_GATE), x), activation.apply(x, gating))


def _candidates(experts: Any) -> list[Gating]:
    """List the gatings to try. Models name their constants freely, so each number is tried in each role."""
    names = sorted(closures.names_in(getattr(type(experts), _transformers.APPLY_GATE)))
    values: list[Any] = [getattr(experts, name, None) for name in names]
    numbers = [float(x) for x in values if type(x) in (int, float) and 0 < x < 1e9]
    interleaved = experts.has_gate and not experts.is_concatenated
    return [
        Gating(ExpertActivation(function, experts.has_gate, alpha, limit, offset), interleaved)
        for limit in [*numbers, None]
        for alpha in [1.0, *numbers]
        for offset in [0.0, 1.0][: 1 + experts.has_gate]
        for function in activation.FUNCTIONS
    ]


RULE = Rule("experts", is_experts, _probe, optional=True)
