"""Lets programs compile, check and test side by side on one GPU, and yet time alone.

Each program has a process group of its own, and a file lists them all. While one times, the others are stopped.
"""

import fcntl
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress

import torch

# A spin of about a millisecond takes twice as long while the GPU still has another process's work.
_SPINS, _CYCLES, _IDLE_SECONDS = 8, 2_000_000, 0.012
_MOST_PROBES = 200
_turn = threading.Lock()


@contextmanager
def alone(groups):
    """`groups` is the path of that file, or None where nothing else runs."""
    if groups is None or _turn.locked():
        yield
        return
    with _turn, groups.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        others = {*map(int, file.read().split())} - {os.getpgrp()}
        _send(signal.SIGSTOP, others)
        try:
            _wait_until_idle()
            yield
        finally:
            _send(signal.SIGCONT, others)


def join(groups):
    """Gives this process a group of its own, and lists it."""
    if os.getpgrp() != os.getpid():
        os.setpgrp()
        with groups.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(os.getpid(), file=file)


def wake(groups):
    """For after a crash, which may have left the others stopped."""
    with groups.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _send(signal.SIGCONT, map(int, file.read().split()))


def _send(number, groups):
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def _wait_until_idle():
    for _ in range(_MOST_PROBES * torch.cuda.is_available()):
        start = time.perf_counter()
        for _ in range(_SPINS):
            torch.cuda._sleep(_CYCLES)
        torch.cuda.synchronize()
        if time.perf_counter() - start < _IDLE_SECONDS:
            return
