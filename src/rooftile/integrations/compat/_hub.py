"""The `kernels` package, through which transformers replaces layers with those of the Hugging Face Hub."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module

#: A function that a Hub kernel may replace is wrapped in a module. This is the function's name in the closure of that
#: module's forward.
HUB_INNER_FUNCTION = "func"


def is_hub_forward(module: Module, forward: Any) -> bool:
    """Whether `forward` is the Hub's version of this module's formula."""
    repository = getattr(module, "_kernel_repo", None)
    if repository is None or not isinstance(forward, MethodType):
        return False
    return forward.__func__.__qualname__ == f"{repository.layer_name}.forward"


def exempt_from_hub(kind: Any, is_exempt: Callable[[Module], bool]) -> None:
    """Make `kernelize` skip some instances of a class. Its only switch is on the class, so that is where this goes."""
    previous = getattr(kind, "kernel_condition", None)
    if not hasattr(kind, "kernel_layer_name") or getattr(previous, "is_exempt", None) is is_exempt:
        return

    def condition(module: Module) -> bool:
        return not is_exempt(module) and (previous is None or previous(module))

    condition.is_exempt = is_exempt  # type: ignore[attr-defined]
    kind.kernel_condition = staticmethod(condition)


def is_hub_function(module: Module) -> bool:
    """Whether the module is the stateless wrapper of a function that a Hub kernel may replace."""
    return hasattr(type(module), "kernel_layer_name") and not (module._parameters or module._modules or module._buffers)


def with_plain_functions(forward: Any) -> Any:
    """Return a model's forward as it would be with no kernel package installed, so that it runs on a CPU."""
    forward = inspect.unwrap(forward)
    scope = dict(forward.__globals__)
    for name, x in forward.__globals__.items():
        if isinstance(x, Module) and is_hub_function(x):
            x = inspect.getclosurevars(type(x).forward).nonlocals[HUB_INNER_FUNCTION]
        if inspect.isfunction(x) and (plain := inspect.unwrap(x)).__globals__ is forward.__globals__:
            scope[name] = _in_scope(plain, scope)
    return _in_scope(forward, scope)


def _in_scope(function: Any, scope: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
