"""Generation runs the model's own code, so that rounding cannot change a token."""

from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations.compat import _transformers
from rooftile.integrations.transformers import forwards


class _Watch(forwards.Patch):
    """Notes whether a model's call generates tokens. Each nested model has this patch, and the outermost decides."""

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or forwards.GENERATING.get() is not None:
            return self.original(model)(*args, **kwargs)
        decodes = bool(kwargs.get("use_cache") or _transformers.passes_cache(kwargs)) and kwargs.get("labels") is None
        token = forwards.GENERATING.set(decodes or _transformers.called_by_generate())
        try:
            return self.original(model)(*args, **kwargs)
        finally:
            forwards.GENERATING.reset(token)


def watch(root: Module) -> None:
    for model in root.modules():
        if hasattr(type(model), "loss_function"):
            forwards.install(model, _Watch())
