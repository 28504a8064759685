"""An operator's allocations and launches, made again without working them out, when a call is like an earlier one.

A model's layers repeat the first one's calls. Small models wait for the host, and most of its time goes into planning.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.runtime import records
from rooftile.runtime.launch import ALIGNMENT, SCALARS, Launcher, Log, Picker, Repeater, picker


class _Tape(NamedTuple):
    """It holds no tensor. A call's are numbered: its arguments, then its outputs, then its scratch."""

    allocations: list[Callable[[], Tensor]]
    constants: list[Any]
    #: Each picks its operands from the tensors' addresses, followed by the constants.
    launches: list[tuple[Repeater, int, Picker]]
    #: With a number in place of each tensor.
    outputs: Any

    def play(self, tensors: list[Tensor], device: torch.device) -> Any:
        tensors += [allocate() for allocate in self.allocations]
        operands = [*map(Tensor.data_ptr, tensors), *self.constants]
        with torch.accelerator.device_index(device.index):
            for repeat, programs, pick in self.launches:
                repeat(programs, pick(operands))
        return _filled(self.outputs, tensors)


def call(function: Callable[..., Any], launcher: Launcher[Any], args: tuple[Any, ...]) -> Any:
    """`function(launcher, *args)`, which must allocate its outputs, read no setting, and act only through the launcher.

    It is taped only if its kernels got no tensors but its very arguments, its outputs and `launcher.scratch`. So a call
    that makes a copy or a view simply runs each time.
    """
    tensors: list[Tensor] = []
    facts, identities = _described(args, tensors), [*map(id, tensors)]
    # A tape that was made with one tensor in two places serves only such calls.
    known = _known_tape(function, launcher, *facts, *map(identities.index, identities))
    if known and known[0]:
        return known[0].play(tensors, launcher.device)
    if known:
        return function(launcher, *args)
    outputs = function(replace(launcher, log=(log := Log([], []))), *args)
    known.append(_tape_of(log, tensors, outputs))
    return outputs


def _described(args: Iterable[Any], tensors: list[Tensor]) -> list[Any]:
    """All that a plan may depend on. It also collects the tensors."""
    facts: list[Any] = []
    for x in args:
        kind = type(x)
        if issubclass(kind, (tuple, list)):
            facts += len(x), *_described(x, tensors)
        elif kind in SCALARS or not issubclass(kind, Tensor):
            # 1, 1.0 and True are equal, but are compiled apart.
            facts += kind, x
        else:
            tensors.append(x)
            facts += x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT
    return facts


@lru_cache(4096)
def _known_tape(*signature: Any) -> list[_Tape | None]:
    """It is empty the first time, and holds None for a call that cannot be taped."""
    return []


def _tape_of(log: Log, arguments: list[Tensor], outputs: Any) -> _Tape | None:
    new = records.tensors(outputs) + log.scratch
    numbers = {id(x): number for number, x in enumerate(arguments + new)}
    allocations: Any = [partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in new]
    constants: list[Any] = []
    launches = []
    for repeat, programs, values in log.launches:
        picks = []
        for x in values:
            if not isinstance(x, Tensor):
                picks.append(len(arguments) + len(new) + len(constants))
                constants.append(x)
            elif id(x) in numbers:
                picks.append(numbers[id(x)])
        if repeat is None or len(picks) < len(values):
            return None
        launches.append((repeat, programs, picker(picks)))
    places = [None if x is None else numbers[id(x)] for x in records.leaves(outputs)]
    return _Tape(allocations, constants, launches, records.refill(outputs, iter(places)))


def _filled(outputs: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(outputs, tuple):
        return None if outputs is None else tensors[outputs]
    return tuple.__new__(type(outputs), [tensors[x] if type(x) is int else _filled(x, tensors) for x in outputs])
