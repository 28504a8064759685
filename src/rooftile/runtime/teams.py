"""Launches teams of programs that hold a long line in their registers between them, so that it is read only once.

Each program loads a part of the line, posts the part's statistics on a board in memory, and waits for the rest of its
team. Nothing guarantees that they are running, so a program that has waited too long writes no result, and joins a
queue. A second launch, in which all statistics are known, does the queue's work. That queue is nearly always empty.
"""

from typing import Any, NamedTuple

import torch

from rooftile.runtime.launch import Launcher
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, ceil_div


class HeldTile(NamedTuple):
    """A program holds `length` elements of each of `across` adjacent lines."""

    length: int
    across: int
    warps: int
    #: The cap on a thread's registers if it holds one 16-bit operand, so that more programs share a core.
    registers: int
    #: The fewest programs in a team. Shorter lines are as fast when they are read again from the cache.
    fewest: int
    #: How many times a program looks for its team before it joins the queue.
    patience: int = 1000


class Teams(NamedTuple):
    tile: HeldTile
    number: int
    #: The programs in each team.
    parts: int
    registers: int


def plan(profile: Profile, tile: HeldTile | None, count: int, length: int, element_bytes: int) -> Teams | None:
    """Plan `count` teams for lines of this length, or return None if teams do not suit them."""
    if tile is None or not profile.teams:
        return None
    # Each thread watches one place on the board, and a team must fit on the device with room to spare.
    parts, most = ceil_div(length, tile.length), min(_watched(profile, tile), profile.cores // 2)
    if not tile.fewest <= parts <= most or 2 * count <= profile.cores or count * parts > profile.max_programs:
        return None
    return Teams(tile, count, parts, tile.registers if element_bytes <= 2 else 0)


def launch(launcher: Launcher[Any], kernel: Any, teams: Teams, *args: Any, **constants: Any) -> None:
    """Run a kernel that takes `args`, and then the board, the count of tasks, a team's size and its patience."""
    tile, tasks = teams.tile, teams.number * teams.parts
    board = torch.zeros(1 + tasks * (1 + tile.across), dtype=torch.int64, device=launcher.device)
    args += board, tasks, teams.parts, tile.patience
    constants |= {"WATCHED": _watched(launcher.profile, tile), "ACROSS": tile.across}
    first = Plan(tasks, tile.length, tile.warps, registers=teams.registers)
    launcher.launch(kernel, first, *args, QUEUED=False, **constants)
    second = Plan(min(tasks, 2 * launcher.profile.cores), tile.length, tile.warps)
    launcher.launch(kernel, second, *args, QUEUED=True, **constants)


def _watched(profile: Profile, tile: HeldTile) -> int:
    return max(1, tile.warps * profile.warp_size // tile.across)
