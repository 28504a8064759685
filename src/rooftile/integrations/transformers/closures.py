"""Everything that looks inside a Python function, or rebuilds one with other globals or another closure."""

import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from rooftile.integrations.transformers.rule import Unsuited


def captured(function: Any) -> dict[str, Any]:
    """The variables in a function's closure."""
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))


def names_in(function: Any) -> set[str]:
    """The globals and attributes that a function names, not counting its decorators' code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else _names(code)


def _names(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
    return names


def strings_in(function: Any) -> set[str]:
    """The names that a function might pass to `getattr` or `hasattr`."""
    constants = inspect.unwrap(function).__code__.co_consts if names_in(function) & {"getattr", "hasattr"} else ()
    return {x for x in constants if isinstance(x, str) and x.isidentifier()}


def globals_of(function: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a decorated function, for which some globals have other values."""

    def rebind(innermost: Any) -> Any:
        # Given a module's `__name__`, torch.compile would look the globals up in that module.
        scope = {name: x for name, x in innermost.__globals__.items() if name != "__name__"}
        return _rebuilt(innermost, scope | replacements, innermost.__closure__)

    return under_decorators(function, rebind)


def under_decorators(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a decorated function, whose decorators call `change(innermost)` in place of the innermost function."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return change(function)
    cells = getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise Unsuited("a decorator hides its forward")
    cells = tuple(CellType(under_decorators(inner, change)) if c.cell_contents is inner else c for c in cells)
    return _rebuilt(function, function.__globals__, cells)


def _rebuilt(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> Any:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
