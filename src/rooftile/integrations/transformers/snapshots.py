"""Recomputing a layer in the state that it had during forward, whatever the user has changed since.

A program may call `eval()`, choose another adapter or remove a hook between forward and backward. With no
checkpointing, that would not change the gradients.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules, _peft


def with_state_of(layer: Module, function: Callable[..., Any]) -> Callable[..., Any]:
    modules = _modules.within(layer)
    parameters = [x for module in modules for x in _modules.parameters(module).values() if x is not None]
    states, trains = [_state(module) for module in modules], [x.requires_grad for x in parameters]
    first = [True]

    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as changes:
            if not (first and first.pop()):
                for module, state in zip(modules, states, strict=True):
                    if _state(module) != state:
                        changes.enter_context(_modules.replacing(module, **_attributes(state)))
                for x, requires_grad in zip(parameters, trains, strict=True):
                    if x.requires_grad != requires_grad:
                        changes.enter_context(_flipped(x))
            return function(*args, **kwargs)

    return run


def _state(module: Module) -> dict[str, Any]:
    """Return the module's mode, its adapters' switches and its hooks, if it has any."""
    attributes = vars(module)
    state = {"training": attributes["training"]}
    if _peft.PEFT_SWITCHES[0] in attributes:
        state |= {name: copy(attributes[name]) for name in _peft.PEFT_SWITCHES if name in attributes}
    if _hooks.any_has_own_hooks(module):
        state |= {name: copy(attributes[name]) for name in _hooks.ALL_HOOK_TABLES}
    return state


def _attributes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: OrderedDict() for name in _hooks.ALL_HOOK_TABLES} | state


@contextmanager
def _flipped(x: Tensor) -> Iterator[None]:
    x.requires_grad_(not x.requires_grad)
    try:
        yield
    finally:
        x.requires_grad_(not x.requires_grad)
