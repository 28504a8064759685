"""The linear layers inside a model's layers, in FP8. Each keeps its class and its parameters."""

import weakref
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import forwards, readers
from rooftile.integrations.transformers.experts import ExpertsPatch, is_experts
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.matmul import scaled
from rooftile.ops import dispatch
from rooftile.ops.fp8.scaling import Fp8Recipe, Scaling, checked, scaling
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.runtime import library
from rooftile.runtime.devices import device_name, fp8_formats

#: A token's matmuls grow with inputs x outputs, and its casts with inputs + outputs. At an H200's rates, FP8 saves
#: more than it costs from about this ratio on.
BREAK_EVEN = 400


class _Follower(forwards.Patch):
    """A patch that uses FP8 while its module is in training mode. If it has a `leader`, that model's mode decides."""

    leader: weakref.ref[Module] | None = None

    def in_training(self, module: Module) -> bool:
        leader = None if self.leader is None else self.leader()
        return (module if leader is None else leader).training and readers.cache_in_use() is None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"leader": None}


class _ExpertsFollower(_Follower):
    """Sets the experts' training mode for the length of a call, because their own patch chooses FP8 by that mode."""

    def forward(self, experts: Any, /, *args: Any, **kwargs: Any) -> Any:
        own_mode, experts.training = experts.training, self.in_training(experts)
        try:
            return self.original(experts)(*args, **kwargs)
        finally:
            experts.training = own_mode


class Fp8Patch(_Follower):
    def __init__(self, recipe: Fp8Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.note = f"fp8_linear, with a scale for each {recipe.scaling}"

    def obstacle(self, layer: Any) -> str | None:
        return None if forwards.plain_parameters(layer) else "its weight is sharded, or its code has changed"

    def applies(self, layer: Any) -> bool:
        return self.in_training(layer) and super().applies(layer)

    def scaling_for(self, input: Tensor) -> Scaling:
        return scaling(self.recipe, dispatch.select("fp8_linear", input), input.device)

    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(layer):
            return self.original(layer)(*args, **kwargs)
        (x,), weight = (*args, *kwargs.values()), layer.weight
        if not _suits(x, weight):
            self.activity.fell_back("its input is not a plain tensor of its weight's width, dtype and device")
            return self.original(layer)(x)
        self.activity.ran("fp8_linear")
        return project(x, [Projection(weight, layer.bias, recipe=self.scaling_for(x))])[0]


def active(layer: Module) -> Fp8Patch | None:
    """Return the layer's patch if a call would now run in FP8. Code that bypasses the layer's forward must ask this."""
    patch = forwards.find(layer, Fp8Patch) if "forward" in layer.__dict__ else None
    return patch if patch is not None and patch.in_training(layer) and forwards.in_use(layer) else None


def recipe_of_head(head: Module, weight: Tensor) -> Fp8Recipe | None:
    """Return the recipe for a fused head that is about to multiply by this weight, and note that in the report."""
    for layer in head.modules():
        patch = forwards.find(layer, Fp8Patch)
        if patch is not None and layer.weight is weight and patch.applies(layer):
            patch.activity.ran("linear_cross_entropy in FP8")
            return patch.recipe
    return None


def note_16_bit_head(model: Any, reason: str) -> None:
    """Report that the model's head has run in 16 bits, if it was to run in FP8."""
    head = model.get_output_embeddings()
    for patch in filter(None, map(active, () if head is None else head.modules())):
        patch.activity.fell_back(reason)


def follow(reference: Module, trained: Module) -> None:
    """Make a reference model, which stays in evaluation mode, use FP8 exactly when the trained model does."""
    for module in reference.modules():
        if (experts := forwards.find(module, ExpertsPatch)) and experts.gains_from_fp8:
            forwards.install(module, _ExpertsFollower())
        if patch := forwards.find(module, _Follower):
            patch.leader = weakref.ref(trained)


def requested(fp8: object, model: Module) -> Fp8Recipe | None:
    """Turn `patch`'s `fp8` argument into a recipe or None, and check that the model's devices have FP8."""
    if fp8 is False or fp8 is None:
        return None
    recipe = Fp8Recipe() if fp8 is True else checked("fp8", fp8)
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type != "meta" and not fp8_formats(device):
            raise ValueError(f"fp8 needs a device that has FP8, and {device_name(device)} has none")
    return recipe


def _suits(x: Any, weight: Tensor) -> bool:
    if type(x) is not Tensor or x.shape[-1:] != weight.shape[1:] or x.device != weight.device:
        return False
    return x.is_floating_point() and library.autocast_dtype(x) == library.autocast_dtype(weight)


def _why_not_worth_it(layer: Any, request: Request) -> str | None:
    if type(layer) is not Linear or forwards.beneath_patches(layer) is not None:
        return "it is not a plain Linear"
    outputs, inputs = request.shapes_of(layer).get("weight", (0, 0))
    if outputs * inputs <= BREAK_EVEN * (outputs + inputs):
        return "it is too small to gain"
    if outputs % scaled.MULTIPLE or inputs % scaled.MULTIPLE:
        return f"its sizes are not multiples of {scaled.MULTIPLE}"
    return None


def _require_a_place_for_fp8(layer: Module, holders: list[Any], recipe: Fp8Recipe) -> None:
    if any("base_layer" in _modules.children(x) and x.get_base_layer() is not layer for x in holders):
        raise Unsuited("it is part of an adapter")
    heads = [x.get_output_embeddings() for x in holders if hasattr(type(x), "get_output_embeddings")]
    if any(head is layer or head in holders for head in heads):
        if not recipe.head:
            raise Unsuited("it is the head")
        return
    kinds = {name for x in holders for name in getattr(type(x), "_no_split_modules", None) or ()}
    if not any(kind.__name__ in kinds for x in holders for kind in type(x).__mro__):
        raise Unsuited("it lies outside the model's layers")
    owner = next(x for x in reversed(holders) if "base_layer" not in _modules.children(x))
    beside_experts = any(name == "experts" or is_experts(x) for name, x in owner.named_children())
    if beside_experts or type(owner).__name__.endswith(("Router", "Gate", "Gating")):
        raise Unsuited("it routes tokens to experts")


def _probe(layer: Module, request: Request) -> Fp8Patch:
    recipe, holders = request.fp8, request.holders_of(layer)
    assert recipe is not None
    _require_a_place_for_fp8(layer, holders, recipe)
    if reason := _why_not_worth_it(layer, request):
        raise Unsuited(reason)
    return Fp8Patch(recipe)


RULE = Rule("fp8", lambda module: isinstance(module, Linear), _probe)
