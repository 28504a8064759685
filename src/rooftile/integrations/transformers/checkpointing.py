"""Checkpointing in a layer's patch: at the level that `patch` was given, or else in place of transformers' own."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from rooftile.checkpointing.offload import Offloader
from rooftile.integrations.compat import _hooks, _modules, _torch, _transformers
from rooftile.integrations.transformers import calls, forwards, snapshots
from rooftile.integrations.transformers.planning import Load, Planner
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.layer.keeping import Level, Outcome, run_keeping
from rooftile.runtime import checks, library

NOTES = {
    "mlp": "recomputes norms, activations and RoPE",
    "layers": "keeps each layer's input and attention output",
    "offload": "keeps each layer's input and attention output on the host",
    "auto": "recomputes only what does not fit",
}
_FUNCTION = _transformers.CHECKPOINTING[1]
#: A level, or "auto" for one that is still to be chosen.
Asked = Level | Literal["auto"]


class _StackCall:
    """What the layers share in one forward pass."""

    def __init__(self, layers: list[Module], planner: Planner | None, level: str | None) -> None:
        self.layers, self.planner, self.offloader = layers, planner, Offloader(is_last_resort=level == "auto")
        #: The call's sizes, each layer's level under "auto", and the layers whose saved tensors are to be measured. The
        #: first layer to run fills these in.
        self.load: Load | None = None
        self.levels: dict[Module, Level] = {}
        self.to_measure: set[Module] = set()


_STACK_CALL: ContextVar[_StackCall | None] = ContextVar("stack call", default=None)
#: Whether the layer that is running is being checkpointed by us.
_TAKEN: ContextVar[bool] = ContextVar("taken", default=False)


def requested(checkpoint: Any) -> str | None:
    if checkpoint is not None:
        checks.one_of("checkpoint", checkpoint, list(NOTES))
    return None if checkpoint is None else str(checkpoint)


class StackPatch(forwards.Patch):
    """The patch for the module that runs the layers. It sets up the state that they share in one forward pass."""

    def __init__(self, stack: Module, level: str | None, planner: Planner | None) -> None:
        super().__init__()
        self.level, self.dormant = level, level is None
        #: Only the language model's layers have a planner. A vision tower runs first, and with a planner it would take
        #: the memory that the language model needs.
        self.planner = planner
        self.note = NOTES.get(level or "", "keeps each layer's input, as transformers was asked to")
        names = calls.parameter_names(type(stack).forward)
        self.cache_position = names.index("use_cache") if "use_cache" in names else None

    def forward(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        yields = self.level in (None, "auto") and torch.compiler.is_compiling()
        if yields or not (stack.training and torch.is_grad_enabled()):
            return self.original(stack)(*args, **kwargs)
        return self._forward(stack, args, kwargs)

    @_torch.never_compiled
    def _forward(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for layer in (layers := _layers(stack)):
            take_over(layer)
        if self.level and self.cache_position is not None and len(args) <= self.cache_position:
            kwargs["use_cache"] = kwargs.get("use_cache") or False
        token = _STACK_CALL.set(_StackCall(layers, self.planner, self.level))
        try:
            return self.original(stack)(*args, **kwargs)
        finally:
            _STACK_CALL.reset(token)


class Checkpointing(forwards.Patch):
    """The base class of `LayerPatch` that checkpoints the layer."""

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.level: Asked | None = level

    def level_for(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked | None:
        """Return the level at which we checkpoint this call, if we do."""
        if "checkpoint" not in self.features or not (layer.training and torch.is_grad_enabled()):
            return None
        if self.level in (None, "auto") and getattr(layer, "gradient_checkpointing", False):
            ours = vars(layer).get(_FUNCTION)
            if not (isinstance(ours, _Handover) and ours.is_replaceable(layer, args)):
                return None
        elif self.level is None:
            return None
        if (obstacle := _why_not_on(args, kwargs)) is None:
            return self.level or "inputs"
        if self.level is not None:
            self.features["checkpoint"].fell_back(obstacle, expected=self.level == "auto")
        return None

    def chosen(self, layer: Module, asked: Asked | None, load: Callable[[list[Module]], Load]) -> Level | None:
        """Turn "auto" into this layer's level. All of a call's layers are planned when the first one asks."""
        if asked != "auto":
            return asked
        if (call := _STACK_CALL.get()) is None or call.planner is None:
            return "inputs"
        if call.load is None:
            call.load = load(call.layers)
            levels, call.to_measure = call.planner.levels(call.load)
            call.levels = dict(zip(call.layers, levels, strict=True))
        # A layer that runs a second time, as in a looped model, was not planned for.
        return call.levels.pop(layer, "inputs")

    def is_measured(self, layer: Module, level: Level | None) -> bool:
        """Whether the planner counts what the layer saves in this call."""
        return level == "all" and (call := _STACK_CALL.get()) is not None and layer in call.to_measure

    def run_checkpointed(self, layer: Module, level: Level | None, function: Any, args: Any, kwargs: Any) -> Any:
        if level is None:
            return function(*args, **kwargs)
        take_over(layer)
        function = partial(_taken, function if level in ("all", "mlp") else snapshots.with_state_of(layer, function))
        call = _STACK_CALL.get()
        run = partial(run_keeping, level, function, args[0], args[1:], kwargs, None if call is None else call.offloader)
        if call and call.planner and call.load and self.is_measured(layer, level):
            return self.noted(call.planner.measuring(layer, call.load, run))
        return self.noted(run())

    def noted(self, outcome: Outcome) -> Any:
        for measure in outcome.measures:
            self.features["checkpoint"].ran(measure)
        for shortfall in outcome.shortfalls:
            self.features["checkpoint"].fell_back(shortfall, expected=self.level == "auto")
        return outcome.output

    def undo(self, layer: Any) -> None:
        if isinstance(ours := vars(layer).get(_FUNCTION), _Handover):
            vars(layer)[_FUNCTION] = ours.theirs


class _Handover:
    """Replaces a layer's checkpointing function, and does not checkpoint when the layer's patch does that itself."""

    def __init__(self, layer: Module, theirs: Any) -> None:
        self.layer, self.theirs = forwards.Owner(layer), theirs

    def is_replaceable(self, layer: Module, args: tuple[Any, ...]) -> bool:
        """Whether keeping the layer's input, in our own way, gives the gradients that transformers' function would."""
        if not _transformers.is_plain_checkpoint(self.theirs) or _modules.is_compiled(layer):
            return False
        if getattr(self.theirs, "keywords", {}).get("use_reentrant") is False:
            return True
        # Reentrant checkpointing gives no gradient through the tensors that a hook sees, and none at all if the input
        # needs none. Ours would give those gradients.
        return (
            bool(args)
            and getattr(args[0], "requires_grad", False)
            and not _hooks.any_has_own_hooks(*_modules.within(layer)[1:])
        )

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.theirs(function, *args, **kwargs)
        taken = _TAKEN.get()
        if _transformers.checkpoints_around_forward(function):
            patch = forwards.outermost(layer := self.layer.get())
            taken = isinstance(patch, Checkpointing) and bool(patch.level_for(layer, args, function.keywords))
        # With no gradients there is nothing to keep, and PyTorch's checkpoint could not be captured in a graph.
        return function(*args) if taken or not torch.is_grad_enabled() else self.theirs(function, *args, **kwargs)


def take_over(layer: Module) -> None:
    theirs = vars(layer).get(_FUNCTION)
    if theirs is not None and not isinstance(theirs, _Handover):
        vars(layer)[_FUNCTION] = _Handover(layer, theirs)


def is_asked_of(layer: Any) -> bool:
    """Whether transformers would checkpoint this call."""
    return bool(getattr(layer, "gradient_checkpointing", False)) and layer.training and torch.is_grad_enabled()


def _why_not_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if library.saved_tensor_hooks() is not None or library.is_in_backward():
        return "something else already checkpoints or offloads its layers"
    if not args or not isinstance(args[0], Tensor):
        return "its hidden states are not a tensor, passed by position"
    if any(hasattr(x, "get_seq_length") or type(x).__name__.endswith("Cache") for x in (*args, *kwargs.values())):
        return "it fills a cache: pass use_cache=False"
    return None


@_torch.never_compiled
def _taken(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _TAKEN.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _TAKEN.reset(token)


def _layers(stack: Module) -> list[Module]:
    lists = [x for x in _modules.children(stack).values() if isinstance(x, ModuleList)]
    return [layer for found in lists for layer in _layers_within(found)]


def _layers_within(module: Module) -> list[Module]:
    if forwards.find(module, Checkpointing) is not None and _transformers.is_layer(module):
        return [module]
    return [layer for child in module.children() for layer in _layers_within(child)]


def planner_of(model: Module) -> Planner | None:
    patches = (forwards.find(module, StackPatch) for module in model.modules())
    return next((patch.planner for patch in patches if patch is not None and patch.planner is not None), None)


def _probe(stack: Module, request: Request) -> StackPatch:
    patch = StackPatch(stack, request.checkpoint, request.planner if request.first_layer in _layers(stack) else None)
    for inner in (forwards.find(layer, Checkpointing) for layer in _layers(stack)):
        assert inner is not None
        inner.features["checkpoint"] = patch.activity
    return patch


RULE = Rule("checkpoint", lambda module: bool(_layers(module)), _probe, keyword="any", optional=True)
