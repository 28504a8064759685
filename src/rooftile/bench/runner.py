"""Runs measurements in a worker process, so that a peer that crashes or ruins the GPU context fails alone."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

import torch

from rooftile.bench import timing
from rooftile.bench.results import Measurement
from rooftile.bench.workload import Case

T = TypeVar("T")


class Runner:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._retire()

    def attempt(self, function: Callable[..., Measurement], case: Case, provider: str, *args: Any) -> Measurement:
        """`function(case, provider, device, *args)`."""
        try:
            result = self.call(function, case, provider, self._device, *args)
        except BrokenProcessPool:
            self._retire()
            return Measurement(case, provider, "failed", "its process crashed")
        if result.status == "failed":
            try:
                self.call(timing.synchronize, self._device)
            except RuntimeError:
                self._retire()
        return result

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)
        return self._pool.submit(_run, function, *args).result()

    def _retire(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def _run(function: Callable[..., T], *args: Any) -> T:
    """Measuring collects garbage often. Frozen, the libraries' own objects are not searched each time."""
    gc.collect()
    gc.freeze()
    return function(*args)


def _exit_with_parent() -> None:
    """Else the worker of a killed benchmark would keep its GPU memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
