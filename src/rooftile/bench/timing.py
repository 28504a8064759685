"""Time, peak memory and the device's ceilings."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# Writing this many bytes flushes the L2 cache of any card, several times over.
_FLUSH_BYTES = 256 * 2**20
# A flush takes about this long on the fastest cards.
_FLUSH_MS = 0.06
_MAX_HOST_MS = 3.0
_MIN_RUNS, _MAX_RUNS = 5, 200


class Times(NamedTuple):
    device: float
    #: The time until the call returns, when its work may still be queued on the device.
    host: float


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()


def median_ms(
    step: Callable[[], object], device: torch.device, seconds: float, prepare: Callable[[], object] = lambda: None
) -> Times:
    """Return `step`'s median times over about `seconds`. `prepare` and a cache flush precede each run, untimed."""
    flush = torch.empty(0 if device.type == "cpu" else _FLUSH_BYTES, dtype=torch.uint8, device=device)
    # The first run may load libraries, and so says nothing of the others.
    _from_idle(step, prepare, device)
    host, whole = map(statistics.median, zip(*(_from_idle(step, prepare, device) for _ in range(3)), strict=True))
    lead = lead_ms(host, whole)
    runs = min(_MAX_RUNS, max(_MIN_RUNS, int(1e3 * seconds / (whole + lead))))
    if device.type == "cpu":
        ms = statistics.median(_from_idle(step, prepare, device)[1] for _ in range(runs))
        return Times(ms, ms)

    # The first third only warms up: under load, a GPU's clock takes a moment to settle at its power limit.
    event = torch.get_device_module(device).Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(runs + runs // 2)]
    hosts = []
    for start, end in pairs:
        prepare()
        for _ in range(1 + int(lead / _FLUSH_MS)):
            flush.zero_()
        start.record()
        hosts.append(_wall_ms(step))
        end.record()
    synchronize(device)
    ms = statistics.median(start.elapsed_time(end) for start, end in pairs[-runs:])
    # A step that waits for the device shows its own host time only when it starts from idle.
    host = min(host, statistics.median(hosts))
    if ms < host < _MAX_HOST_MS:
        # A model that is bound by the host makes its calls back to back, so the host is timed in that way too.
        for _ in range(2 * _MAX_RUNS):
            prepare()
            hosts.append(_wall_ms(step))
        host = statistics.median(hosts[-_MAX_RUNS:])
    return Times(ms, host)


def lead_ms(host: float, whole: float) -> float:
    """Return how long to keep the device busy with flushes before a run, so that the host can queue the run ahead.

    The events then see the device's time alone. But such light work lets a device at its power limit raise its clock.
    So a step gets no lead if the host is sure to keep up, or is so slow that it probably waits for the device.
    """
    return 2 * host if whole - host < host < _MAX_HOST_MS else 0


def allocated(device: torch.device) -> int:
    """Return the bytes that tensors now hold on the device. PyTorch keeps no such count for the CPU."""
    return 0 if device.type == "cpu" else int(torch.get_device_module(device).memory_allocated(device))


def peak_memory(step: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes of tensors that `step` holds at once, beyond those that existed before it."""
    # Older garbage that was freed during the step would hide as much of the step's own memory.
    gc.collect()
    if device.type == "cpu":
        # Without this setting, the profiler logs each start and stop.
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
    """Measure the rates of a large copy, counting bytes read and written, and of a large matmul on random data."""
    size, side = (2**26, 512) if device.type == "cpu" else (2**31, 16384)
    source = torch.empty(size // 4, device=device).normal_()
    copy = torch.empty_like(source)
    copy_ms = median_ms(lambda: copy.copy_(source), device, seconds).device
    a, b = torch.randn(2, side, side // 2, dtype=dtype, device=device)
    product = a.new_empty(side, side)
    matmul_ms = median_ms(lambda: torch.mm(a, b.T, out=product), device, 3 * seconds).device
    return Ceilings(2e3 * size / copy_ms, 1e3 * side**3 / matmul_ms)


def _wall_ms(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


def _from_idle(step: Callable[[], object], prepare: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Return the milliseconds until `step` returns, and until the device has finished it."""
    prepare()
    synchronize(device)
    host = _wall_ms(step)
    return host, host + _wall_ms(lambda: synchronize(device))
