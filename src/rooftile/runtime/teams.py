"""Launches teams of programs that hold a long row in their registers between them, so that it is read only once.

Each program loads a part of the row, posts the part's statistics on a board in memory, and waits for the rest of its
team. Nothing guarantees that they are running, so a program that has waited too long writes no result, and joins a
queue. A second launch, in which all statistics are known, does the queue's work. That queue is nearly always empty.
"""

from typing import Any, NamedTuple

import torch

from rooftile.runtime.launch import Launcher
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Plan, ceil_div


class HeldTile(NamedTuple):
    """A program holds `block` elements of a row."""

    block: int
    warps: int
    #: The cap on a thread's registers if it holds one 16-bit operand, so that more programs share a core.
    registers: int
    #: The fewest programs in a team. Shorter rows are as fast when they are read again from the cache.
    fewest: int
    #: How many times a program looks for its team before it joins the queue.
    patience: int = 1000


class Teams(NamedTuple):
    #: The first launch's plan, which has a program for each part of each row.
    plan: Plan
    parts: int
    patience: int


def plan(profile: Profile, tile: HeldTile | None, rows: int, width: int, element_bytes: int) -> Teams | None:
    """Plan a team for each row, or return None if teams do not suit such rows."""
    if tile is None or not profile.teams:
        return None
    # Each thread watches one place on the board, and a team must fit on the device with room to spare.
    parts, most = ceil_div(width, tile.block), min(tile.warps * profile.warp_size, profile.cores // 2)
    if not tile.fewest <= parts <= most or 2 * rows <= profile.cores or rows * parts > profile.max_programs:
        return None
    registers = tile.registers if element_bytes <= 2 else 0
    return Teams(Plan(rows * parts, tile.block, tile.warps, registers=registers), parts, tile.patience)


def launch(launcher: Launcher[Any], kernel: Any, teams: Teams, *args: Any, **constants: Any) -> None:
    """Run a kernel that takes `args`, and then the board, the count of tasks, a team's size and its patience."""
    (first, parts, patience), profile = teams, launcher.profile
    board = torch.zeros(1 + 2 * first.programs, dtype=torch.int64, device=launcher.device)
    second = first._replace(programs=min(first.programs, 2 * profile.cores), registers=0)
    args += board, first.programs, parts, patience
    for each, queued in (first, False), (second, True):
        launcher.launch(kernel, each, *args, QUEUED=queued, THREADS=first.warps * profile.warp_size, **constants)
