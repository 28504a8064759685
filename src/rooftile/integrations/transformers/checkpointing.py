"""Checkpointing. It takes the place of transformers' own, in every layer that could have had that."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from rooftile.checkpointing.cheap import CheapResults
from rooftile.checkpointing.offload import Offloader
from rooftile.checkpointing.replay import Replay
from rooftile.integrations import _compat
from rooftile.integrations.transformers import forwards, passes
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.runtime import checks, library

NOTES = {
    "mlp": "recomputes norms, activations and RoPE",
    "layers": "keeps each layer's input and attention output",
    "offload": "keeps each layer's input and attention output on the host",
}


def requested(checkpoint: Any) -> str | None:
    if checkpoint is not None:
        checks.one_of("checkpoint", checkpoint, list(NOTES))
    return None if checkpoint is None else str(checkpoint)


class StackPatch(forwards.Patch):
    """On the module that runs the layers."""

    def __init__(self, stack: Module, level: str) -> None:
        super().__init__()
        self.level, self.note = level, NOTES[level]
        parameters = list(inspect.signature(type(stack).forward).parameters)[1:]
        self.cache_position = parameters.index("use_cache") if "use_cache" in parameters else None

    @_compat.never_compiled
    def forward(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (stack.training and torch.is_grad_enabled()):
            return self.original(stack)(*args, **kwargs)
        if self.cache_position is not None and len(args) <= self.cache_position and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False
        theirs_fills_no_cache = getattr(stack, "gradient_checkpointing", False)
        if _why_not_now() or _compat.passes_cache(kwargs) or (kwargs.get("use_cache") and not theirs_fills_no_cache):
            # transformers' own checkpointing stays as it is, and the layers say why ours does not run.
            return self.original(stack)(*args, **kwargs)
        with ExitStack() as contexts:
            contexts.enter_context(passes.started(replayed=self.level != "mlp"))
            for layer in _layers(stack):
                if forwards.find(layer, _LayerPatch):
                    contexts.enter_context(_compat.without_checkpointing(layer))
            return self.original(stack)(*args, **kwargs)


class _LayerPatch(forwards.Patch):
    def __init__(self, level: str) -> None:
        super().__init__()
        self.level = level

    @_compat.never_compiled
    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (layer.training and torch.is_grad_enabled()):
            return self.original(layer)(*args, **kwargs)
        if obstacle := _why_not_now() or _why_not_on(args, kwargs):
            self.activity.fell_back(obstacle)
            return self.original(layer)(*args, **kwargs)
        run = partial(_run, layer, self.original(layer))
        if self.level == "mlp":
            with (results := CheapResults()).dropped():
                output = run(*args, **kwargs)
            if results.any_dropped:
                self.activity.ran(self.level)
            elif args[0].requires_grad:
                self.activity.fell_back("its layers save nothing that our kernels could recompute")
            return output
        this_pass = passes.CURRENT.get()
        offloader = None if self.level != "offload" else this_pass.offloader if this_pass else Offloader()
        output = (replay := Replay(run, offloader))(*args, **kwargs)
        for measure in self.level, *replay.measures:
            self.activity.ran(measure)
        for shortfall in replay.shortfalls:
            self.activity.fell_back(shortfall)
        return output


@_compat.never_compiled
def _run(layer: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _compat.without_checkpointing(layer):
        return forward(*args, **kwargs)


def _why_not_now() -> str | None:
    if library.saved_tensor_hooks() is not None or _compat.is_in_backward():
        return "something else already checkpoints or offloads its layers"
    return None


def _why_not_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if not args or not isinstance(args[0], Tensor):
        return "its hidden states are not a tensor, passed by position"
    if any(hasattr(x, "get_seq_length") or type(x).__name__.endswith("Cache") for x in (*args, *kwargs.values())):
        return "it fills a cache: pass use_cache=False"
    return None


def _layers(stack: Module) -> list[Module]:
    lists = [x for x in stack.children() if isinstance(x, ModuleList)]
    return [x for layers in lists for x in layers.modules() if _compat.is_layer(x) and not _holds_layers(x)]


def _holds_layers(module: Module) -> bool:
    return any(_compat.is_layer(x) for x in module.modules() if x is not module)


def _probe(stack: Module, request: Request) -> StackPatch:
    assert request.checkpoint is not None
    return StackPatch(stack, request.checkpoint)


def _install(stack: Module, patch: StackPatch) -> None:
    forwards.install(stack, patch)
    for layer in _layers(stack):
        if forwards.find(layer, _LayerPatch) is None:
            forwards.install(layer, inner := _LayerPatch(patch.level))
            inner.activity = patch.activity


RULE = Rule("checkpoint", lambda module: bool(_layers(module)), _probe, _install)
