"""Flattens and rebuilds records (named tuples, perhaps nested), since operators and autograd take flat arguments."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor

T = TypeVar("T")


def leaves(record: Any) -> list[Any]:
    """Flatten nested tuples into a list of their leaves. A list counts as one leaf."""
    if not isinstance(record, tuple):
        return [record]
    found = []
    for part in record:
        found += leaves(part) if isinstance(part, tuple) else [part]
    return found


def refill(template: T, values: Iterator[Any]) -> T:
    """Rebuild the template's structure, taking its leaves from `values`."""
    filled: Any
    if isinstance(template, tuple):
        parts = [refill(part, values) if isinstance(part, tuple) else next(values) for part in template]
        filled = tuple(parts) if type(template) is tuple else type(template)(*parts)
    else:
        filled = next(values)
    return cast(T, filled)


def tensors(record: Any) -> list[Tensor]:
    return [x for x in leaves(record) if isinstance(x, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], record: T) -> T:
    return refill(record, iter([function(x) if isinstance(x, Tensor) else x for x in leaves(record)]))


def with_tensors(record: T, replacements: tuple[Tensor, ...]) -> T:
    """Return a copy of the record with its tensors replaced, in order, by `replacements`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), record)
