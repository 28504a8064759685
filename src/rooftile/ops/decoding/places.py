"""Where each row's keys and values lie in a cache of (slots, key heads, channels)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: A team is up to this many adjacent rows that share a prompt, and read its keys together.
TEAM = 8


class Places(NamedTuple):
    """Each row's slots in the cache: its prompt's, then `step` slots of its own, then one for its new token."""

    #: (rows, 3): the prompt's first slot, the prompt's length, and the first of the row's own slots.
    rows: Tensor
    #: (teams, 2): each team's first row, and its count of rows.
    teams: Tensor
    #: (rows,): False for a row that has finished. Its output is zero, and it neither reads nor writes the cache.
    live: Tensor
    #: (1,): the count of its own slots that each row has filled.
    step: Tensor
    #: The longest prompt's length, and the count of slots reserved for each row. Launches are planned from these.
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
