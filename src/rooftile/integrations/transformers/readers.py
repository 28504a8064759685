"""Finding out whether any code can read a decoder's result at a padded position. If none can, padding may be skipped.

A decoder is not told what its caller will do. Three callers are known to read labelled positions only: a model whose
own loss runs with its logits skipped, TRL's head, and a sequence classifier.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules, _origins, _transformers, _trl
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.calls import parameter_names
from rooftile.layer.spec import LayerSpec
from rooftile.sampling.cache import Cache

_RETURNED = "the logits or hidden states are returned, and the caller may read them at padded positions"
_WATCHED = "a hook or another forward watches the hidden states"


@dataclass
class ModelCall:
    """What a decoder knows about the call of the model that contains it."""

    model: Module | None = None
    labels: tuple[Tensor, ...] = ()
    #: Why a value at a position with no label may reach the caller, if it may.
    leak: str | None = _RETURNED
    #: Whether the caller is TRL's head, which returns no router logits.
    by_trl: bool = False
    #: Whether the decoder has skipped any padding, or any other position with no label.
    skipped_positions: bool = False
    #: In a merged pass, these are the first micro-batch's call, and the token count of the largest micro-batch.
    first: "ModelCall | None" = None
    head_tokens: int = 0
    #: In a merged pass, the size that its rows had in their own micro-batches, before they were padded to one length.
    tokens_given: int = 0
    #: In a merged pass, this holds an empty tensor like the hidden states, and the closed specs that were just read.
    read_already: tuple[Tensor, dict[Module, LayerSpec]] | None = None
    #: In a call that `sample` makes, the keys and values that attention reads and fills.
    cache: Cache | None = None

    @property
    def is_fused(self) -> bool:
        """Whether the head is certain not to materialise the logits."""
        return (self.first or self).leak is None


_CURRENT: ContextVar[ModelCall | None] = ContextVar("model call", default=None)


@contextmanager
def announced(call: ModelCall) -> Iterator[None]:
    token = _CURRENT.set(call)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def labels_among(*given: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in given if isinstance(x, Tensor))


def current_call() -> ModelCall:
    call = _CURRENT.get() or ModelCall()
    if call.first is None and (found := _trl.trl_head_call()) is not None:
        return ModelCall(found[0], labels_among(*found[1:]), None, by_trl=True)
    return call


def cache_in_use() -> Cache | None:
    return None if torch.compiler.is_compiling() or (call := _CURRENT.get()) is None else call.cache


def call_around(decoder: Module) -> ModelCall:
    call = current_call()
    # A hook may call some other model.
    return call if call.model and _path_to(decoder, call.model) else ModelCall()


def recorded_outputs(decoder: Any, arguments: dict[str, Any]) -> list[str]:
    """List what the decoder is asked to return from its layers."""
    asked = {name: arguments.get(f"output_{name}") for name in ("attentions", "hidden_states", "router_logits")}
    return [name for name, x in asked.items() if (getattr(decoder.config, f"output_{name}", False) if x is None else x)]


def fills_cache(decoder: Any, arguments: dict[str, Any]) -> bool:
    asked = (
        getattr(decoder.config, "use_cache", False) if arguments.get("use_cache") is None else arguments["use_cache"]
    )
    checkpoints = getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled()
    return bool(asked and not checkpoints) or _transformers.passes_cache(arguments)


def only_config_caches(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the model's call would fill a cache that only its config asks for, and that can be left out."""
    if kwargs.get("use_cache") is not None or _transformers.passes_cache(kwargs):
        return False
    decoder = model.get_decoder()
    # Any further output would move up into the cache's place.
    alone = hasattr(decoder, "config") and fills_cache(decoder, {}) and not recorded_outputs(decoder, kwargs)
    return alone and "use_cache" in parameter_names(type(model).forward)


def why_padding_is_read(decoder: Any, call: ModelCall, recorded: list[str], closed: Collection[Module]) -> str | None:
    """Say who may read a hidden state at a padded position. The layers in `closed` are known to contain no hooks."""
    if reader := why_result_is_read(decoder, call):
        return reader
    for name in recorded:
        if not (call.by_trl and name == "router_logits"):
            return f"the {name} are returned, and the caller may read them at padded positions"
    return _WATCHED if is_watched_within(decoder, closed) else None


def why_result_is_read(decoder: Any, call: ModelCall) -> str | None:
    """Say who may read the decoder's last hidden states at a position with no label."""
    if call.leak is not None or call.model is None or call.first is not None:
        return call.leak
    holders = _path_to(decoder, call.model)[1:-1]
    if foreign := [x for x in holders if not _origins.is_library_code(type(x).forward)]:
        return f"{type(foreign[0]).__name__} may read the hidden states at padded positions"
    return _WATCHED if any(map(is_watched, [*holders, decoder])) else None


def is_watched_within(decoder: Any, closed: Collection[Module]) -> bool:
    # Trainers hook the embeddings, which run before any padding is skipped.
    embeddings, watchable = decoder.get_input_embeddings(), list[Module]()
    for child in [x for x in decoder.children() if x is not embeddings]:
        for x in child if isinstance(child, torch.nn.ModuleList) else [child]:
            watchable += [x] if x in closed else _modules.within(x)
    return any(map(is_watched, watchable))


def is_watched(module: Module) -> bool:
    """Whether user code has given the module a hook or a forward."""
    forward = forwards.beneath_patches(module)
    return _hooks.has_foreign_hooks(module) or not (forward is None or _origins.is_library_code(forward))


def has_own_hooks(embeddings: Any) -> bool:
    """Whether user code has given the module, or one within it, a hook or a forward.

    The hook with which transformers and PEFT make the embeddings' result require a gradient does not count.
    """
    for module in filter(is_watched, _modules.within(embeddings)):
        hooks = [x for x in _hooks.forward_hooks(module) if not _hooks.is_harmless(x)]
        if not hooks or _hooks.has_backward_hooks(module) or not all(map(_hooks.only_requires_grad, hooks)):
            return True
    return False


def any_is_hooked(modules: list[Module]) -> bool:
    hooked = [x for x in _hooks.with_own_hooks(modules) if _hooks.has_foreign_hooks(x)]
    return _hooks.has_global_hooks() or any(map(has_own_hooks, hooked))


def _path_to(decoder: Module, module: Module) -> list[Module]:
    """List the modules from `module` down to the decoder. The list is empty if the decoder is not within it."""
    if module is decoder:
        return [module]
    for child in () if isinstance(module, torch.nn.ModuleList) else module.children():
        if path := _path_to(decoder, child):
            return [module, *path]
    return []


class _LabelsPatch(forwards.Patch):
    """Under `unpad="always"`, tell the decoder the labels, since a padded position that has one is still computed."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.position = parameter_names(type(model).forward).index("labels")

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = *args[self.position : self.position + 1], kwargs.get("labels"), kwargs.get("shift_labels")
        if torch.compiler.is_compiling() or not (labels := labels_among(*given)):
            return self.original(model)(*args, **kwargs)
        with announced(ModelCall(model, labels)):
            return self.original(model)(*args, **kwargs)


def announce_labels(module: Module) -> None:
    """If the module is a model that takes labels, make its calls announce them."""
    takes_labels = hasattr(type(module), "loss_function") and "labels" in parameter_names(type(module).forward)
    if takes_labels and forwards.find(module, _LabelsPatch) is None:
        forwards.install(module, _LabelsPatch(module))
