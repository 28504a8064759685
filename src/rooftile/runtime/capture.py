"""CUDA graph capture. The graphs of one `Recorder` share a memory pool, so they must run one at a time."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from rooftile.runtime.devices import profile_for

# All recorders of a device capture on one stream, and the allocator's cache cannot be emptied during a capture.
_CAPTURING = threading.RLock()


def is_available(device: torch.device) -> bool:
    return device.type == "cuda" and profile_for(device).vendor == "nvidia"


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        self.total_bytes = torch.cuda.get_device_properties(device).total_memory
        #: How much memory the captures have made the allocator reserve.
        self.reserved_bytes = 0
        self._last_stream = torch.cuda.current_stream(device)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Run the block on the capture stream, after all earlier work and before all later work."""
        ambient, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        with _CAPTURING:
            side.wait_stream(ambient)
            try:
                with torch.cuda.device(self.device), torch.cuda.stream(side):
                    yield
            finally:
                ambient.wait_stream(side)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the function's launches as a graph, and return a function that replays it. Call this in `session`."""
        graph, before, collects = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device), gc.isenabled()
        # The garbage collector might destroy another graph, which CUDA forbids during a capture.
        gc.disable()
        try:
            # `torch.cuda.graph` would also wait for the GPU and empty the allocator's cache, each time.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if collects:
                gc.enable()
            self.reserved_bytes += max(0, torch.cuda.memory_reserved(self.device) - before)
        return graph.replay

    def waits_in(self, function: Callable[[], None]) -> bool:
        """Run the function, and return whether it waited for the GPU.

        PyTorch cannot recover from capturing a function that waits.
        """
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as seen:
            # The mode applies to all threads, so it must only warn: "error" would raise in other threads too.
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        for other in [x for x in seen if "synchroniz" not in str(x.message).lower()]:
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        return any("called a synchronizing" in str(x.message) for x in seen)

    def take_turn(self) -> None:
        """Make the current stream wait for the last replay, if that ran on another stream."""
        if (stream := torch.cuda.current_stream(self.device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def random_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device)

    @contextmanager
    def random_numbers_from(self, state: torch.Tensor) -> Iterator[None]:
        """Draw random numbers from `state` within the block, and restore the generator afterwards."""
        with torch.random.fork_rng([self.device]):
            torch.cuda.set_rng_state(state, self.device)
            yield


class Repeated:
    """Wraps a function that works in place. The first call runs it, and later calls replay a CUDA graph of it."""

    #: PyTorch frees a dropped graph's memory only by emptying its whole cache. That is worth doing once dropped graphs
    #: hold this fraction of the device's memory.
    _MOST_ABANDONED = 0.02
    _abandoned_bytes = 0

    def __init__(self, function: Callable[[], None], device: torch.device | None) -> None:
        """If `device` is None, nothing is captured and every call runs the function."""
        self._run, self._recorder = function, None if device is None else Recorder(device)
        self._is_first, self.is_replayed, self.failure = True, False, ""

    def __call__(self) -> None:
        if self._recorder is None or not self._is_first:
            return self._run()
        self._is_first = False
        with self._recorder.session():
            # Run once before capturing: the first run compiles and loads kernels, and allocates cuBLAS's workspace.
            if self._recorder.waits_in(self._run):
                self.failure = "a step waits for the GPU, as dynamic RoPE does"
                return None
            try:
                self._run, self.is_replayed = self._recorder.capture(self._run), True
            except RuntimeError as error:
                self.failure = f"a capture failed: {str(error).strip().splitlines()[0]}"
        return None

    def __enter__(self) -> "Repeated":
        return self

    def __exit__(self, *_: Any) -> None:
        del self._run
        if self._recorder is not None:
            Repeated._abandoned_bytes += self._recorder.reserved_bytes
            if Repeated._abandoned_bytes > self._MOST_ABANDONED * self._recorder.total_bytes:
                Repeated._abandoned_bytes = 0
                with _CAPTURING:
                    torch.cuda.empty_cache()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's capture stream. All recorders share it, because cuBLAS keeps a workspace per stream."""
    return torch.cuda.Stream(device)
