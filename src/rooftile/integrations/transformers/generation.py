"""Generation runs the model's own code, so that rounding cannot change a token."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations import _compat
from rooftile.integrations.transformers import forwards


class _Watch(forwards.Patch):
    """On each model, and each model within one. The outermost call decides for all that it runs."""

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or forwards.GENERATING.get() is not None:
            return self.original(model)(*args, **kwargs)
        caches = kwargs.get("use_cache") or _compat.passes_cache(kwargs)
        return _run(bool(caches) and kwargs.get("labels") is None, self.original(model), *args, **kwargs)

    def undo(self, model: Any) -> None:
        ours = vars(model).get("generate")
        if isinstance(ours, partial) and ours.func is _generate:
            del model.generate
            if ours.args[1] is not None:
                model.generate = ours.args[1]


def watch(root: Module) -> None:
    for model in root.modules():
        if hasattr(type(model), "loss_function"):
            forwards.install(model, _Watch())
            if hasattr(type(model), "generate"):
                vars(model)["generate"] = partial(_generate, model, vars(model).get("generate"))


def _generate(model: Any, previous: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run(True, previous or partial(type(model).generate, model), *args, **kwargs)


def _run(generating: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = forwards.GENERATING.set(generating)
    try:
        return function(*args, **kwargs)
    finally:
        forwards.GENERATING.reset(token)
