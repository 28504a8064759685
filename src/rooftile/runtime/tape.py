"""Caches an operator's allocations and launches as a "tape", which later calls of the same signature replay.

A model's layers all repeat the first layer's calls. In small models the GPU waits for the CPU, which would otherwise
spend most of its time planning launches.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.runtime import records
from rooftile.runtime.launch import (
    ALIGNMENT,
    SCALARS,
    Launcher,
    Log,
    Picker,
    Repeater,
    descriptor_like,
    is_descriptor,
    picker,
)


class _Tape(NamedTuple):
    """One call's allocations and launches.

    A tape holds no tensors. It refers to them by number: first the arguments, then the outputs, then the scratch.
    """

    allocations: list[Callable[[], Tensor]]
    constants: list[Any]
    #: For each descriptor: its index among the operands, the number of its tensor, and a copy that has no tensor.
    descriptors: list[tuple[int, int, Any]]
    #: Each launch's `Picker` selects its operands from a list of the tensors' addresses followed by the constants.
    launches: list[tuple[Repeater, int, Picker]]
    #: The call's outputs, with each tensor replaced by its number.
    outputs: Any

    def play(self, tensors: list[Tensor], device: torch.device) -> Any:
        tensors += [allocate() for allocate in self.allocations]
        operands = [*map(Tensor.data_ptr, tensors), *self.constants]
        for index, number, example in self.descriptors:
            operands[index] = descriptor_like(example, base=tensors[number])
        with torch.accelerator.device_index(device.index):
            for repeat, programs, pick in self.launches:
                repeat(programs, pick(operands))
        return _filled(self.outputs, tensors)


def call(function: Callable[..., Any], launcher: Launcher[Any], args: tuple[Any, ...]) -> Any:
    """Return `function(launcher, *args)`, by replaying a cached tape if there is one.

    The function must allocate its outputs, read no global setting, and act only through the launcher. A call is cached
    only if every tensor that its kernels got is an argument, an output or from `launcher.scratch`. So a call that
    passes a copy or a view to a kernel runs in full each time.
    """
    tensors: list[Tensor] = []
    facts, identities = _described(args, tensors), [*map(id, tensors)]
    # The key records which arguments are the same tensor, because a tape is valid only for that pattern.
    known = _known_tape(function, launcher, *facts, *map(identities.index, identities))
    if known and known[0]:
        return known[0].play(tensors, launcher.device)
    if known:
        return function(launcher, *args)
    outputs = function(replace(launcher, log=(log := Log([], []))), *args)
    known.append(_tape_of(log, tensors, outputs))
    return outputs


def _described(args: Iterable[Any], tensors: list[Tensor]) -> list[Any]:
    """Return everything about the arguments that a launch plan may depend on, and append their tensors to `tensors`."""
    facts: list[Any] = []
    for x in args:
        kind = type(x)
        if issubclass(kind, (tuple, list)):
            facts += len(x), *_described(x, tensors)
        elif kind in SCALARS or not issubclass(kind, Tensor):
            # The type is part of the key, because 1, 1.0 and True are equal but compile to different kernels.
            facts += kind, x
        else:
            tensors.append(x)
            facts += x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT
    return facts


@lru_cache(4096)
def _known_tape(*signature: Any) -> list[_Tape | None]:
    """Return the cache's entry for this signature: a list that starts empty, and later holds a tape or None.

    None marks a call that cannot be replayed.
    """
    return []


def _tape_of(log: Log, arguments: list[Tensor], outputs: Any) -> _Tape | None:
    new = records.tensors(outputs) + log.scratch
    numbers = {id(x): number for number, x in enumerate(arguments + new)}
    allocations: Any = [partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in new]
    constants: list[Any] = []
    launches, descriptors = [], []
    for repeat, programs, values in log.launches:
        picks = []
        for x in values:
            tensor = x.base if is_descriptor(type(x)) else x
            if isinstance(tensor, Tensor) and id(tensor) not in numbers:
                return None
            if isinstance(x, Tensor):
                picks.append(numbers[id(x)])
                continue
            picks.append(len(arguments) + len(new) + len(constants))
            constants.append(x if tensor is x else None)
            if tensor is not x:
                descriptors.append((picks[-1], numbers[id(tensor)], descriptor_like(x, base=None)))
        if repeat is None:
            return None
        launches.append((repeat, programs, picker(picks)))
    places = [None if x is None else numbers[id(x)] for x in records.leaves(outputs)]
    return _Tape(allocations, constants, descriptors, launches, records.refill(outputs, iter(places)))


def _filled(outputs: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(outputs, tuple):
        return None if outputs is None else tensors[outputs]
    return tuple.__new__(type(outputs), [tensors[x] if type(x) is int else _filled(x, tensors) for x in outputs])
