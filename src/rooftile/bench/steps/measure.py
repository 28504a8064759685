"""Check one provider on one job, then time its steps."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from rooftile.bench import compiling, timing, training
from rooftile.bench.results import Measurement, StepDetails, Timing
from rooftile.bench.steps import check, kernels
from rooftile.bench.steps.batches import Batch
from rooftile.bench.steps.floors import flops
from rooftile.bench.steps.jobs import FORWARD_JOBS, JOBS, Shape, new_batch
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.workload import Case, Function, Unavailable

_MIN_STEPS, _MAX_STEPS, _VARYING_STEPS = 5, 200, 7


class Lengths(NamedTuple):
    """The batch lengths of the steps after the first one, which has the job's full length."""

    untimed: list[int]
    timed: list[int]
    profiled: int


def lengths(case: Case, steps: int) -> Lengths:
    """Choose the lengths. A varying job ignores `steps`, so that all providers get the same ones, each only once."""
    longest = Shape(*case.shape).length
    if not JOBS[case.variant].varying:
        return Lengths([], [longest] * steps, longest)
    if longest < 32:
        raise Unavailable("it needs a length of at least 32")
    # Compilers specialise on what divides a size, so a length of each such kind runs before the timing starts.
    untimed = [longest - less for less in (1, 2, 8, 16)]
    unseen = [length for length in range(longest // 2, longest) if length not in untimed]
    timed = random.Random(0).sample(unseen, _VARYING_STEPS)
    mean = statistics.mean(timed)
    return Lengths(untimed, timed, min(set(unseen) - set(timed), key=lambda length: abs(length - mean)))


def measure(
    case: Case, provider: str, speed_up: Function, device: torch.device, ceilings: timing.Ceilings, seconds: float
) -> Measurement:
    expected = check.reference(case, device)
    timing.free_memory(device)
    held_before = timing.allocated(device)
    trainer = Trainer(case, device, ours=provider.startswith("rooftile"))
    first = new_batch(case, Shape(*case.shape).length).to(device)
    timing.synchronize(device)
    start = time.perf_counter()
    with speed_up(trainer.model):
        loss = check.forward_backward(trainer, first)
        timing.synchronize(device)
        first_ms = 1e3 * (time.perf_counter() - start)
        gap = check.worst_gap(case, check.fingerprint(trainer, loss), expected)
        if gap.error > gap.allowed:
            return Measurement(case, provider, "wrong", f"relative error {gap.error:.2g} in the {gap.name}")
        first_ms += _wall_ms(trainer.update, device)

        def peak_mib(run: Callable[[], object]) -> float:
            gc.collect()
            if device.type == "cpu":
                held = training.held_bytes(trainer.model, trainer.optimizer)
            else:
                held = timing.allocated(device) - held_before
            return (held + timing.peak_memory(run, device)) / 2**20

        for batch in _batches(trainer, lengths(case, 0).untimed):
            trainer.step(batch)
        # Memory is measured on the longest batch. That step's time also tells how many steps will fill `seconds`.
        taken = []
        step_mib = peak_mib(lambda: taken.append(_wall_ms(partial(trainer.step, first), device)))
        plan = lengths(case, min(_MAX_STEPS, max(_MIN_STEPS, int(1e3 * seconds / taken[0]))))
        *timed, profiled = _batches(trainer, [*plan.timed, plan.profiled])
        times, recompiled_ms = time_each_step(trainer, timed)
        floor_ms = 1e3 * statistics.mean(flops(trainer, batch).step for batch in timed) / ceilings.flops_per_s
        whole = Timing(times.device, floor_ms, step_mib, times.host)

        forward = None
        if case.variant in FORWARD_JOBS:
            evaluate = torch.no_grad()(partial(trainer.loss, first))
            times = timing.median_ms(evaluate, device, seconds)
            floor_ms = 1e3 * flops(trainer, first).forward / ceilings.flops_per_s
            forward = Timing(times.device, floor_ms, peak_mib(evaluate), times.host)
        by_kind = kernels.by_kind(partial(trainer.step, profiled), device, provider.startswith("rooftile"))
    return Measurement(
        case, provider, "ok", "", gap.error, forward, whole, StepDetails(first_ms, by_kind, recompiled_ms)
    )


def _batches(trainer: Trainer, lengths: list[int]) -> list[Batch]:
    return [new_batch(trainer.case, length, seed).to(trainer.device) for seed, length in enumerate(lengths, 1)]


def time_steps(trainer: Trainer, batches: list[Batch]) -> timing.Times:
    return time_each_step(trainer, batches)[0]


def time_each_step(trainer: Trainer, batches: list[Batch]) -> tuple[timing.Times, list[float]]:
    """Run the steps back to back. Return their median times, and separately the time of each step that recompiled.

    Each step's time is scaled to the mean length before the median is taken.
    """
    on_cpu, module = trainer.device.type == "cpu", torch.get_device_module(trainer.device)
    host_marks: list[float] = []
    events, recompiled = [], set[int]()

    def mark() -> None:
        host_marks.append(time.perf_counter())
        if not on_cpu:
            events.append(module.Event(enable_timing=True))
            events[-1].record()

    def typical(times: list[float]) -> float:
        per_position = statistics.median(ms / batches[i].length for i, ms in enumerate(times) if i not in recompiled)
        return per_position * statistics.fmean(batch.length for batch in batches)

    with compiling.watched(trainer.device, lambda: recompiled.add(len(host_marks) - 1)):
        mark()
        for batch in batches:
            trainer.step(batch)
            mark()
    timing.synchronize(trainer.device)
    if len(recompiled) == len(batches):
        raise RuntimeError(f"it recompiled in all {len(batches)} timed steps")
    host = [1e3 * (end - start) for start, end in itertools.pairwise(host_marks)]
    device = host if on_cpu else [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return timing.Times(typical(device), typical(host)), [max(device[i], host[i]) for i in sorted(recompiled)]


def _wall_ms(run: Callable[[], object], device: torch.device) -> float:
    timing.synchronize(device)
    start = time.perf_counter()
    run()
    timing.synchronize(device)
    return 1e3 * (time.perf_counter() - start)
