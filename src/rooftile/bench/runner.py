"""Runs measurements in a worker process, so that a peer that crashes or ruins the GPU context fails alone."""

import gc
import importlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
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
        self._spares: list[ProcessPoolExecutor] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._retire()
        for spare in self._spares:
            spare.shutdown(cancel_futures=True)

    def attempt(self, function: Callable[..., Measurement], case: Case, provider: str, *args: Any) -> Measurement:
        """Run `function(case, provider, device, *args)` in the worker, and replace a worker that it has broken."""
        try:
            result = self.call(function, case, provider, self._device, *args)
        except BrokenProcessPool:
            self._retire()
            return Measurement(case, provider, "failed", "its process crashed")
        if result.reason.startswith("OutOfMemoryError"):
            self._retire()
        elif result.status == "failed":
            try:
                self.call(timing.synchronize, self._device)
            except RuntimeError:
                self._retire()
        return result

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if self._pool is None:
            self._pool = self._spares.pop() if self._spares else _new_worker()
        return self._pool.submit(_run, function, *args).result()

    def renew(self, expected: int) -> None:
        """Give the next call a new process. Starting one is slow, so up to `expected` start side by side."""
        self._retire()
        if not self._spares:
            self._spares = [_new_worker() for _ in range(min(expected, os.cpu_count() or 1))]
            wait([spare.submit(_import_libraries) for spare in self._spares])

    def _retire(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)


def _import_libraries() -> None:
    for name in "rooftile.bench.measure", "transformers.modeling_utils", "peft":
        with suppress(ImportError):
            importlib.import_module(name)


def _run(function: Callable[..., T], *args: Any) -> T:
    """Call `function` with the existing objects frozen, so that each garbage collection need not search them."""
    gc.collect()
    gc.freeze()
    return function(*args)


def _exit_with_parent() -> None:
    """Make this worker exit when its parent does, or the worker of a killed benchmark would keep its GPU memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
