"""Registers functions as PyTorch operators, so that compilers and dispatch modes see each as one step.

Plain eager calls skip the dispatcher.
"""

import inspect
from collections.abc import Callable, Iterable
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor

from rooftile.runtime import records

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("rooftile", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
_PLAIN_VALUES = {NoneType, bool, int, float, str, list, torch.dtype}


def define(name: str, allocate: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that registers a function as the operator `rooftile::name`.

    The function must not modify or return an argument. Its annotations give the schema. It may take and return named
    tuples, which are flattened here and nowhere else. `allocate` takes the same arguments and returns the unfilled
    outputs, which is all that tracing needs.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        inputs = tuple([_template(parameter.annotation) for parameter in signature.parameters.values()])
        outputs = _template(signature.return_annotation)
        arguments = ", ".join(f"{kind} a{number}" for number, kind in enumerate(records.leaves(inputs)))
        schema = f"{name}({arguments}) -> ({', '.join(records.leaves(outputs))})"

        def flat(structured: Callable[..., Any]) -> Callable[..., Any]:
            def run(*leaves: Any) -> Any:
                results = records.leaves(structured(*records.refill(inputs, iter(leaves))))
                return tuple(results) if len(results) > 1 else results[0]

            return run

        _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, flat(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"rooftile::{name}", flat(allocate), lib=_LIBRARY)
        operator = getattr(torch.ops.rooftile, name).default

        holders = [i for i, part in enumerate(inputs) if {"Tensor", "Tensor?"} & set(records.leaves(part))]

        def call(*args: Any) -> Any:
            if may_skip_dispatcher([args[i] for i in holders]):
                return function(*args)
            return records.refill(outputs, iter(records.leaves(operator(*records.leaves(args)))))

        return cast(F, call)

    return decorate


def may_skip_dispatcher(args: Iterable[Any]) -> bool:
    """Whether nothing traces or intercepts the call, and all its tensors are plain tensors with real storage."""
    return not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack() and _are_plain(args)


def _are_plain(args: Iterable[Any]) -> bool:
    for x in args:
        kind = type(x)
        if kind in _PLAIN_TENSORS:
            if x.is_meta or x.is_neg() or not torch._C._has_storage(x):
                return False
        elif kind not in _PLAIN_VALUES and not (isinstance(x, tuple) and _are_plain(x)):
            return False
    return True


def _template(annotation: Any) -> Any:
    """Return a value with the annotation's structure, whose leaves are the schema's names for their types."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if hasattr(annotation, "_fields"):
        return annotation(*map(_template, annotation.__annotations__.values()))
    if origin is tuple:
        return tuple(map(_template, parts))
    if origin is list:
        return _template(parts[0]) + "[]"
    if origin is Literal:
        return "str"
    if isinstance(annotation, UnionType):
        return _template(parts[0]) + "?"
    return _SCHEMA_TYPES[annotation]
