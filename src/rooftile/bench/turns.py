"""Lets programs compile, check and test side by side on one GPU, and yet time alone.

Each program has a process group of its own, and a file lists them all. While one times, the others are stopped.
"""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# These spins of a millisecond each take twice as long while the GPU still has another process's work.
_SPINS, _CYCLES, _IDLE_SECONDS = 8, 2_000_000, 0.012
_MOST_PROBES = 200
_turn = threading.Lock()


@contextmanager
def between_turns(groups: Path) -> Iterator[set[int]]:
    """Wait for the current turn to end, and hold off the next. Changes to the set of groups are written back."""
    with groups.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        listed = {*map(int, file.read().split())}
        changed = set(listed)
        yield changed
        if changed != listed:
            file.seek(0)
            file.writelines(f"{group}\n" for group in changed)
            file.truncate()


@contextmanager
def alone(groups: Path | None) -> Iterator[None]:
    """Stop the other programs for the length of the block. `groups` is None where nothing else runs."""
    if groups is None or _turn.locked():
        yield
        return
    with _turn, between_turns(groups) as listed:
        others = listed - {os.getpgrp()}
        send(signal.SIGSTOP, others)
        try:
            _wait_until_idle()
            yield
        finally:
            send(signal.SIGCONT, others)


def join(groups: Path) -> None:
    """Give this process a group of its own, and list it."""
    if os.getpgrp() != os.getpid():
        os.setpgrp()
        groups.touch()
        with between_turns(groups) as listed:
            listed.add(os.getpid())


def wake(groups: Path) -> None:
    """Resume the listed programs after a crash, which may have left them stopped."""
    with between_turns(groups) as listed:
        send(signal.SIGCONT, listed)


def send(number: int, groups: Iterable[int]) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def _wait_until_idle() -> None:
    for _ in range(_MOST_PROBES * torch.cuda.is_available()):
        start = time.perf_counter()
        for _ in range(_SPINS):
            torch.cuda._sleep(_CYCLES)
        torch.cuda.synchronize()
        if time.perf_counter() - start < _IDLE_SECONDS:
            return
