"""Run chosen rows of the benchmark in a chosen order, for a GPU that is lent by the minute. A plan has lines such as:

    training_step:lora rooftile-triton torch-compile
    softmax:plain:4096x50257 torch-compile rooftile-triton rooftile-triton@twice=(16384,16)

A line with no provider has them all. Each row is saved as it comes, and a second run leaves out the rows that the
output already has. With `--workers`, cases are compiled and checked side by side, and take turns to be timed.
"""

import argparse
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
import warm_caches
import workers
from tune.candidates import candidate_of

import rooftile
from rooftile.bench import measure as op_measure
from rooftile.bench import results, timing, turns
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.providers import WORKLOADS, providers
from rooftile.bench.runner import Runner
from rooftile.bench.steps import kernels
from rooftile.bench.unchecked import cases, stepper
from rooftile.runtime import devices

STORED = [Path(__file__).parents[2] / "benchmarks/results" / name for name in ("h200.json", "h200-steps.json")]
TIMERS = (
    "rooftile.bench.timing.median_ms",
    "rooftile.bench.steps.measure.time_each_step",
    "rooftile.bench.steps.kernels.by_name",
    # With these timers a peer picks among its kernel's variants, and on a busy card it would pick badly.
    "triton.runtime.Autotuner._bench",
    "torch._inductor.runtime.triton_heuristics.CachingAutotuner.benchmark_all_configs",
    "cuda.tile.tune._tune._TimingCandidate.run_benchmark",
)
# A first step is not timed alone, so tools/report.py leaves it out of a run with a tag.
BESIDE_TAG = "beside other work"


def every_provider(case, device):
    return [
        name for name in providers(case.op, device) if name != "rooftile-torch" and WORKLOADS[case.op].takes(case, name)
    ]


def rows_of(plan, device):
    lines = [words for line in plan.read_text().splitlines() if (words := line.partition("#")[0].split())]
    listed = [(case, names) for text, *names in lines for case in cases(text)]
    return [(case, provider) for case, names in listed for provider in names or every_provider(case, device)]


def alone(groups, function, *args):
    """Call `function` in this worker, and stop the other programs whenever it times something."""
    if groups is None:
        return function(*args)
    turns.join(groups)
    with ExitStack() as stack:
        for name in TIMERS:
            # cuTile may not be installed.
            with suppress(ImportError, AttributeError) if name.startswith("cuda.") else ExitStack():
                stack.enter_context(patch(name, turns.alone(groups)(resolve_name(name))))
        return function(*args)


def measure_row(case, provider, device, ceilings, args):
    def listing(step, device, by_name=kernels.by_name):
        found = by_name(step, device)
        for line in kernels.slowest(found, args.lines):
            print(line, flush=True)
        return found

    with candidate_of(case.op, provider) as name, patch.object(kernels, "by_name", listing):
        row = alone(args.beside, op_measure.measure, case, name, device, ceilings, args.seconds)
        if args.lines and case.op in OP_WORKLOADS and row.status == "ok":
            step = stepper(providers(case.op, device)[name](case), OP_WORKLOADS[case.op].inputs(case, device))
            alone(args.beside, lambda: kernels.by_name(step, device))
    return replace(row, provider=provider)


def summary(row):
    found = [(t.ms, t.ratio, t.host_ms, t.peak_mib) for t in (row.forward, row.forward_backward) if t]
    figures = "; ".join("{:.4g} ms, {:.2f} of the floor, host {:.3g}, {:.0f} MiB".format(*t) for t in found)
    return f"{row.case.title}, {row.provider}: {figures or f'{row.status}, {row.reason}'}"


def new_run(device, args):
    with Runner(device) as runner:
        # The clock needs a second or two to settle at the power limit.
        seconds = max(0.5, args.seconds)
        ceilings = runner.call(alone, args.beside, timing.measure_ceilings, device, torch.bfloat16, seconds)
    machine = devices.device_name(device), devices.profile_for(device).name, results.versions(rooftile.__version__)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return results.Run(date, BESIDE_TAG if args.beside else None, *machine, *ceilings)


def bytes_needed(case, stored):
    """Estimate a case's memory: the most that a provider took in the stored runs, plus what an op's check takes."""
    rows = [row for row in stored if row.case == case and row.status == "ok"]
    peak = 1.15 * 2**20 * max(((row.forward_backward or row.forward).peak_mib for row in rows), default=0)
    if case.op not in OP_WORKLOADS:
        # A job's check runs the plain model. Where that model's memory is not known, the job gets the whole card.
        return 2 * workers.GIB + peak if any(row.provider == "torch-eager" for row in rows) else sys.maxsize
    workload = OP_WORKLOADS[case.op]
    inputs = workload.inputs(case, torch.device("meta"))
    held = sum(x.nbytes for x in inputs.values())
    # The reference works on a block of rows. What it cannot cut it holds in fp64, with two gradients.
    uncut = sum(x.numel() for name, x in inputs.items() if workload.whole or name in workload.shared)
    return workers.GIB + 2 * held + max(peak, min(8 * workers.GIB, 40 * held) + 24 * uncut)


def forget(device):
    op_measure._problem.cache_clear()
    timing.free_memory(device)


def measure_all(rows, device, args):
    """Measure the rows. A case's providers run one after another in one worker, unless they need a new process."""
    start, saving = time.perf_counter(), threading.Lock()
    run = results.load(args.output) if args.output.exists() else new_run(device, args)
    ceilings = timing.Ceilings(run.bytes_per_s, run.flops_per_s)
    found = {(row.case, row.provider): row for row in run.measurements}
    order = dict.fromkeys([*rows, *found])

    def keep(row):
        with saving:
            found[row.case, row.provider] = row
            results.save(replace(run, measurements=[found[key] for key in order if key in found]), args.output)
            print(f"{time.perf_counter() - start:3.0f} s", summary(row), flush=True)

    def work(runner, case, last_try):
        todo, ended = [row for row in rows if row[0] == case and row not in found], True
        for row in todo:
            if case.variant in WORKLOADS[case.op].isolated:
                runner.renew(len(todo) - todo.index(row))
            result = runner.attempt(measure_row, *row, ceilings, args)
            if result.status == "failed" and args.beside:
                turns.wake(args.beside)
                # The failure may be only for want of the memory that others hold.
                if not last_try:
                    ended = False
                    print("To be tried again:", summary(result), flush=True)
                    continue
            keep(result)
        runner.call(forget, device)
        return ended

    stored = [row for path in STORED for row in results.load(path).measurements]
    sizes = {case: bytes_needed(case, stored) for case in dict.fromkeys(row[0] for row in rows if row not in found)}
    todo = list(sizes)
    if args.workers > 1:
        # The large ops start first, and the small ones fill the gaps. Jobs keep their order.
        todo.sort(key=lambda case: -sizes[case] if case.op in OP_WORKLOADS else 0)
    workers.run(todo, work, sizes.get, args.workers, device, args.share)


def warm_tasks(rows, device):
    """Return the tasks that compile the rows, with the slow jobs first. Eager PyTorch has nothing to compile."""
    rows = [(case, name) for case, name in rows if name != "torch-eager"]
    jobs = {(case.variant, name) for case, name in rows if case.op not in OP_WORKLOADS}
    every = warm_caches.tasks(dict.fromkeys(job for job, _ in sorted(jobs)), warm_caches.PROVIDERS, device)
    ops = [warm_caches.Task(case, name, "op") for case, name in rows if case.op in OP_WORKLOADS]
    return [task for task in every if (task.case.variant, task.provider) in jobs] + ops


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("plan", type=Path)
    add("--output", type=Path, default=Path("plan.json"), help="default: %(default)s")
    add("--seconds", type=float, default=0.5, help="of timed runs for each figure (default: %(default)s)")
    add("--lines", type=int, default=0, help="list this many of each row's slowest kernels")
    add(
        "--beside",
        type=Path,
        metavar="FILE",
        help="lists the process groups to stop during each timing: see bench/turns.py",
    )
    add("--workers", type=int, default=1, help="processes (default: %(default)s)")
    add("--warm", action="store_true", help="time nothing, and only fill the caches on disk")
    add("--share", type=float, default=0.85, help="of the card's memory for the workers (default: %(default)s)")
    args = parser.parse_args()
    device = devices.default_device()
    rows = rows_of(args.plan, device)
    if args.warm:
        return warm_caches.run(warm_tasks(rows, device), args.workers, device, args.share)
    with tempfile.NamedTemporaryFile() as groups:
        args.beside = args.beside or (Path(groups.name) if args.workers > 1 else None)
        return measure_all(rows, device, args)


if __name__ == "__main__":
    sys.exit(main())
