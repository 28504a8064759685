"""Time, peak memory and the device's ceilings."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# Several times any L2 cache.
_FLUSH_BYTES = 256 * 2**20
_MIN_RUNS, _MAX_RUNS = 5, 500


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def median_ms(
    step: Callable[[], object], device: torch.device, seconds: float, prepare: Callable[[], object] = lambda: None
) -> float:
    """The median time of `step` over about `seconds`. `prepare` and a cache flush come before each run, untimed."""
    flush = torch.empty(0 if device.type == "cpu" else _FLUSH_BYTES, dtype=torch.uint8, device=device)

    def before() -> None:
        prepare()
        flush.zero_()

    # The first run may load libraries, and so says nothing of how many will fit.
    _times(step, before, device, 1)
    start = time.perf_counter()
    _times(step, before, device, 1)
    runs = min(_MAX_RUNS, max(_MIN_RUNS, int(seconds / (time.perf_counter() - start))))
    # The first third only warms up: under load, a GPU's clock takes a moment to settle at its power limit.
    return statistics.median(_times(step, before, device, runs + runs // 2)[runs // 2 :])


def peak_memory(step: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `step` holds at once, beyond those that existed before it."""
    if device.type == "cpu":
        # Else the profiler logs each start and stop.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.autograd.profiler.profile(profile_memory=True) as trace:
            step()
        assert trace.kineto_results is not None
        events = sorted(
            (e for e in trace.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
        )
        return int(max(itertools.accumulate((e.nbytes() for e in events), initial=0)))
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    step()
    return int(module.max_memory_allocated(device) - before)


def measure_ceilings(device: torch.device, dtype: torch.dtype, seconds: float) -> Ceilings:
    """The rates of a large copy, counting bytes read and written, and of a large matmul on random data."""
    size, side = (2**26, 512) if device.type == "cpu" else (2**31, 16384)
    source = torch.empty(size // 4, device=device).normal_()
    copy = torch.empty_like(source)
    copy_ms = median_ms(lambda: copy.copy_(source), device, seconds)
    a, b = torch.randn(2, side, side // 2, dtype=dtype, device=device)
    product = a.new_empty(side, side)
    matmul_ms = median_ms(lambda: torch.mm(a, b.T, out=product), device, 3 * seconds)
    return Ceilings(2e3 * size / copy_ms, 1e3 * side**3 / matmul_ms)


def _times(step: Callable[[], object], before: Callable[[], None], device: torch.device, runs: int) -> list[float]:
    if device.type == "cpu":
        times = []
        for _ in range(runs):
            before()
            began = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - began))
        return times
    event = torch.get_device_module(device).Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(runs)]
    for start, end in pairs:
        before()
        start.record()
        step()
        end.record()
    synchronize(device)
    return [start.elapsed_time(end) for start, end in pairs]
