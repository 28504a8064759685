"""Inspecting the names, constants and closure of a Python function."""

import inspect
from functools import cache
from types import CodeType
from typing import Any


def captured(function: Any) -> dict[str, Any]:
    """Return the variables in a function's closure."""
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))


def names_in(function: Any) -> frozenset[str]:
    """Return the globals and attributes that a function names, not counting its decorators' code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset() if code is None else _names(code)


@cache
def _names(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
    return frozenset(names)


def keys_in(function: Any) -> set[str]:
    """Return the strings that a function might look up in its `**kwargs`."""
    return {x for x in inspect.unwrap(function).__code__.co_consts if isinstance(x, str) and x.isidentifier()}


def strings_in(function: Any) -> set[str]:
    """Return the names that a function might pass to `getattr` or `hasattr`."""
    constants = inspect.unwrap(function).__code__.co_consts if names_in(function) & {"getattr", "hasattr"} else ()
    return {x for x in constants if isinstance(x, str) and x.isidentifier()}


def globals_of(function: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})
