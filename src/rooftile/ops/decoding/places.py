"""Where each row's keys and values lie in a cache of (slots, key heads, channels)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: Up to this many rows read their prompt's keys together.
TEAM = 8


class Places(NamedTuple):
    """A row sees its prompt's slots, then `step` slots of its own, and then its new token, which takes the next one."""

    #: (rows, 3): the prompt's first slot, its length, and the row's first own slot.
    rows: Tensor
    #: (teams, 2): the first of some adjacent rows that have one prompt, and their count.
    teams: Tensor
    #: (rows,), and False for a row that has ended. Its output is zero, and it reads and writes nothing.
    live: Tensor
    #: (1,).
    step: Tensor
    #: The longest prompt, and the own slots of each row. The host plans by these.
    longest: int
    room: int


def places_of(rows: Sequence[tuple[int, int, int]], step: Tensor, room: int) -> Places:
    teams, first = [], 0
    for _, samples in itertools.groupby(rows, lambda row: row[:2]):
        stop = first + len(list(samples))
        teams += [(start, min(TEAM, stop - start)) for start in range(first, stop, TEAM)]
        first = stop
    tables = [torch.tensor(x, dtype=torch.int64, device=step.device) for x in (rows, teams)]
    live = step.new_ones(len(rows), dtype=torch.bool)
    return Places(tables[0], tables[1], live, step, max(length for _, length, _ in rows), room)
