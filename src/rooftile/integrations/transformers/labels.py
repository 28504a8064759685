"""The labels of the call in progress. A decoder is not told them, but they decide which padded positions matter."""

import inspect
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import forwards

CURRENT: ContextVar[tuple[Tensor, ...]] = ContextVar("labels", default=())


class _LabelsPatch(forwards.Patch):
    def __init__(self, model: Module) -> None:
        super().__init__()
        self.position = _parameter_names(model).index("labels")

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(model)(*args, **kwargs)
        given = *args[self.position : self.position + 1], kwargs.get("labels"), kwargs.get("shift_labels")
        token = CURRENT.set(tuple(x for x in given if isinstance(x, Tensor)))
        try:
            return self.original(model)(*args, **kwargs)
        finally:
            CURRENT.reset(token)


def watch(module: Module) -> None:
    """If it is a model that takes labels, have its calls publish them."""
    takes_labels = hasattr(type(module), "loss_function") and "labels" in _parameter_names(module)
    if takes_labels and forwards.find(module, _LabelsPatch) is None:
        forwards.install(module, _LabelsPatch(module))


def _parameter_names(model: Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)[1:]
