"""Records are named tuples, perhaps nested. Operators and autograd take only their leaves, in order."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor

T = TypeVar("T")


def leaves(record: Any) -> list[Any]:
    """A list is one leaf."""
    if not isinstance(record, tuple):
        return [record]
    found = []
    for part in record:
        found += leaves(part) if isinstance(part, tuple) else [part]
    return found


def refill(template: T, values: Iterator[Any]) -> T:
    """A record of the template's form, with these leaves."""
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
    """The record, with other tensors in place of its `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), record)
