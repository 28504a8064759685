"""Lets programs compile, check and test side by side on one GPU, and yet time alone.

Each program has a process group of its own, and a file lists them all. While one times, the others are stopped.
"""

import fcntl
import os
import signal
import time
from contextlib import contextmanager, suppress

import torch

# A spin of about a millisecond takes twice as long while the GPU still has another process's work.
_SPINS, _CYCLES, _IDLE_SECONDS = 8, 2_000_000, 0.012
_MOST_PROBES = 200
_stopped = set()


@contextmanager
def alone(groups):
    """`groups` is the path of that file, or None where nothing else runs."""
    if groups is None or _stopped:
        yield
        return
    with groups.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _stopped.update({*map(int, file.read().split())} - {os.getpgrp()})
        _send(signal.SIGSTOP)
        try:
            _wait_until_idle()
            yield
        finally:
            _send(signal.SIGCONT)
            _stopped.clear()


def _send(number):
    for group in _stopped:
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
