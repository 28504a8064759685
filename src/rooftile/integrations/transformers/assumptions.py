"""Noticing that a module has changed since it was patched, so that our op might no longer equal its own code.

A module's result depends on its code, on the attributes that the code names, and in the same way on the children that
it calls. These are recorded when the module is patched, and compared on each call. Tensors are left out, because our
ops read the weights afresh on each call.
"""

import copy
import inspect
import sys
from collections.abc import Collection
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _hub, _modules, _origins
from rooftile.integrations.transformers import closures, forwards


class Assumptions:
    def __init__(self, module: Module, ignoring: Collection[str] = (), methods: Collection[str] = ()) -> None:
        """Record the module's code and attributes.

        `ignoring` names the attributes that the patch reads afresh on each call. `methods` names any methods that other
        code calls in place of `forward`.
        """
        self.code = Code(type(module), also=tuple(methods))
        self.values: dict[str, Any] = {}
        self.config_values: dict[str, Any] = {}
        self.children: dict[str, Assumptions] = {}
        for name in self._read_from(module, ignoring={"training", *dir(Module), *self.code.methods, *ignoring}):
            value = getattr(module, name, None)
            if isinstance(value, Module):
                self.children[name] = Assumptions(value)
            elif name == "config" and value is not None:
                # In a forward, `dtype` is a tensor's attribute. The config's `dtype` changes when the model is saved,
                # so it is ignored.
                read = self._read_from(value, ignoring={"dtype", *ignoring})
                read = [key for key in read if not inspect.ismethod(_setting(value, key))]
                self.config_values = {key: _snapshot(_setting(value, key)) for key in read}
            elif not isinstance(value, Tensor):
                self.values[name] = _snapshot(value)
                # An activation may hold on to the function that it found in PyTorch's place when it was built.
                self.code.follow_held(getattr(value, "func", value))

    def _read_from(self, owner: Any, ignoring: set[str]) -> list[str]:
        names = sorted(self.code.names - ignoring)
        return [name for name in names if name in self.code.optional or _setting(owner, name, _ABSENT) is not _ABSENT]

    def broken(self, module: Any) -> str | None:
        """Describe the first assumption that no longer holds, or return None if all hold."""
        if self.code.changed(module):
            return "its code has changed"
        for name, value in self.values.items():
            if _differs(getattr(module, name, None), value):
                return f"its {name} has changed"
        settings = vars(module.config) if self.config_values else {}
        for name, value in self.config_values.items():
            if _differs(settings[name] if name in settings else _setting(module.config, name), value):
                return f"its config's {name} has changed"
        for name, assumptions in self.children.items():
            child = _modules.children(module).get(name)
            if child is None or forwards.foreign_forward(child) is not None or assumptions.broken(child):
                return f"its {name} has changed"
            if _hooks.has_hooks(child):
                return f"a hook watches its {name}"
        return None


class Code:
    """A record of a class's forward and of the methods and globals that it uses, any of which a user may replace."""

    def __init__(self, kind: type[Module], already_changed: bool = False, also: tuple[str, ...] = ()) -> None:
        self.kind, self.already_changed, self.also = kind, already_changed, also
        self.methods: dict[str, Any] = {}
        self.globals: list[tuple[Any, str, Any]] = []
        #: The globals that are `Module`s, such as the wrapper of a function that a Hub kernel may replace.
        self.modules: list[Module] = []
        #: Every name that the code uses, and those among them that it may pass to `getattr` or `hasattr`.
        self.names: set[str] = set()
        self.optional: set[str] = set()
        for name in "forward", *also:
            self._follow_method(name)

    def changed(self, module: Any = None) -> bool:
        kind = self.kind if module is None else type(module)
        for name, method in self.methods.items():
            found = getattr(kind, name, None)
            if found is not method and not _is_wrapped_again(found, method):
                return True
            if name != "forward" and module is not None and name in vars(module):
                return True
        for owner, name, value in self.globals:
            if (found := getattr(owner, name, None)) is not value and not _origins.is_zero3s_linear(found):
                return True
        return self.already_changed

    def __reduce__(self) -> tuple[Any, ...]:
        # Functions are pickled by name, which not all of them have, so a copy looks at the class again.
        return Code, (self.kind, self.changed(), self.also)

    def follow_held(self, function: Any) -> None:
        names = [name for name, x in vars(torch.nn.functional).items() if x is function] if callable(function) else []
        self._follow_pytorch(torch.nn.functional, frozenset(names))

    def _follow_method(self, name: str) -> None:
        self.methods[name] = getattr(self.kind, name)
        # The method may call those that it overrides.
        for base in self.kind.__mro__:
            if name in vars(base) and base is not Module:
                if getattr(base, name) is not self.methods[name]:
                    self.globals.append((base, name, getattr(base, name)))
                self._follow(getattr(base, name))

    def _follow(self, function: Any) -> None:
        scope, names = closures.globals_of(function), closures.names_in(function)
        owner = sys.modules.get(scope.get("__name__", ""))
        self.optional |= closures.strings_in(function)
        self.names |= names | self.optional
        for name in sorted(names):
            is_method = inspect.isfunction(getattr(self.kind, name, None)) and not hasattr(Module, name)
            if is_method and name not in self.methods:
                self._follow_method(name)
            value = getattr(owner, name, None)
            if isinstance(value, ModuleType):
                self._follow_pytorch(value, names)
            if name not in scope or value is None or isinstance(value, ModuleType):
                continue
            if not any(seen is owner and key == name for seen, key, _ in self.globals):
                self.globals.append((owner, name, value))
                if isinstance(value, Module):
                    self.modules.append(value)
                    value = closures.captured(type(value).forward).get(_hub.HUB_INNER_FUNCTION)
                if closures.globals_of(value) is scope:
                    self._follow(value)

    def _follow_pytorch(self, namespace: ModuleType, names: frozenset[str]) -> None:
        """Record the PyTorch functions that the code may call, such as `F.silu`, since our kernels replace them."""
        # Attention with dropout runs its own code in any case.
        for name in (names - {"dropout"}) & vars(namespace).keys() if namespace in _PYTORCH else ():
            value = vars(namespace)[name]
            if isinstance(value, ModuleType):
                self._follow_pytorch(value, names - {name})
            elif (namespace, name) not in [entry[:2] for entry in self.globals]:
                self.globals.append((namespace, name, value))
                self.already_changed |= not _origins.is_pytorchs(value)


_PYTORCH = torch, torch.nn, torch.nn.functional


def _setting(owner: Any, name: str, default: Any = None) -> Any:
    """Read an attribute, from the instance's dict if possible.

    A config's `getattr` is slow, and raises an error of its own for a setting that differs from layer to layer.
    """
    if name in (own := vars(owner)):
        return own[name]
    try:
        return getattr(owner, name)
    except Exception:
        return default


_ABSENT = object()


def _is_wrapped_again(function: Any, method: Any) -> bool:
    """Whether `function` is `method` wrapped once more in the same decorator.

    transformers does that to a layer's forward in each subclass, such as the one that FSDP2 makes.
    """
    code = getattr(function, "__code__", None)
    return getattr(function, "__wrapped__", None) is method and code is getattr(method, "__code__", False)


def _comparable(value: Any) -> Any:
    """Return a value that equals its own copy, which a partial or a bound method would not."""
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return value.__func__ if isinstance(value, MethodType) else value


def _snapshot(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else _comparable(value)


def _differs(value: Any, snapshot: Any) -> bool:
    if value is snapshot:
        return False
    value = _comparable(value)
    return type(value) is not type(snapshot) or bool(value != snapshot)
