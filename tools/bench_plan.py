"""Run chosen rows of the benchmark in a chosen order, for a GPU that is lent by the minute. A plan has lines such as:

    training_step:lora rooftile-triton torch-compile
    softmax:plain:4096x50257 torch-compile rooftile-triton rooftile-triton@twice=(16384,16)

A line with no provider has them all. Each row is saved as it comes, and a second run leaves out the rows that the
output already has.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import torch
import turns
import warm_caches
from kernel_times import cases, stepper
from triton.runtime import Autotuner
from tune import candidate_of

import rooftile
from rooftile.bench import results, timing
from rooftile.bench.measure import measure
from rooftile.bench.providers import OP_WORKLOADS, WORKLOADS, providers
from rooftile.bench.runner import Runner
from rooftile.bench.steps import kernels
from rooftile.bench.steps import measure as steps
from rooftile.runtime import devices

# The last is how a peer picks among its kernel's variants.
TIMERS = (timing, "median_ms"), (steps, "time_steps"), (kernels, "by_name"), (Autotuner, "_bench")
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
    """Runs in a worker. The other programs are stopped whenever `function` times something."""
    with ExitStack() as stack:
        for owner, name in TIMERS if groups else ():
            stack.enter_context(patch.object(owner, name, turns.alone(groups)(getattr(owner, name))))
        return function(*args)


def measure_row(case, provider, device, ceilings, args):
    def listing(step, device, by_name=kernels.by_name):
        found = by_name(step, device)
        for name in sorted(found, key=lambda name: -found[name].ms)[: args.lines]:
            print(f"  {found[name].ms:8.3f} {found[name].launches:5} {name[:150]}", flush=True)
        return found

    with candidate_of(case.op, provider) as name, patch.object(kernels, "by_name", listing):
        row = alone(args.beside, measure, case, name, device, ceilings, args.seconds)
        if args.lines and case.op in OP_WORKLOADS and row.status == "ok":
            step = stepper(providers(case.op, device)[name](case), OP_WORKLOADS[case.op].inputs(case, device))
            alone(args.beside, lambda: kernels.by_name(step, device))
    return replace(row, provider=provider)


def summary(row):
    found = [(t.ms, t.ratio, t.host_ms, t.peak_mib) for t in (row.forward, row.forward_backward) if t]
    figures = "; ".join("{:.4g} ms, {:.2f} of the floor, host {:.3g}, {:.0f} MiB".format(*t) for t in found)
    return f"{row.case.title}, {row.provider}: {figures or f'{row.status}, {row.reason}'}"


def new_run(runner, device, args):
    ceilings = runner.call(alone, args.beside, timing.measure_ceilings, device, torch.bfloat16, args.seconds)
    machine = devices.device_name(device), devices.profile_for(device).name, results.versions(rooftile.__version__)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return results.Run(date, BESIDE_TAG if args.beside else None, *machine, *ceilings)


def measure_all(rows, device, args):
    start = time.perf_counter()
    with Runner(device) as runner:
        run = results.load(args.output) if args.output.exists() else new_run(runner, device, args)
        done = {(row.case, row.provider) for row in run.measurements}
        rows, ceilings = [row for row in rows if row not in done], timing.Ceilings(run.bytes_per_s, run.flops_per_s)
        isolated = [row for row in rows if row[0].variant in WORKLOADS[row[0].op].isolated]
        for row in rows:
            if row in isolated:
                runner.renew(len(isolated) - isolated.index(row))
            run.measurements.append(runner.attempt(measure_row, *row, ceilings, args))
            results.save(run, args.output)
            print(f"{time.perf_counter() - start:3.0f} s", summary(run.measurements[-1]), flush=True)


def warm_tasks(rows, device):
    """A job's come first, since they take longest. Eager PyTorch has nothing to compile."""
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
    add("--beside", type=Path, metavar="FILE", help="lists the process groups to stop during each timing: see turns.py")
    add("--warm", type=int, metavar="PROCESSES", help="time nothing, and only fill the caches on disk")
    add("--share", type=float, default=0.85, help="of the card's memory for --warm (default: %(default)s)")
    args = parser.parse_args()
    device = devices.default_device()
    rows = rows_of(args.plan, device)
    if args.warm:
        return warm_caches.run(warm_tasks(rows, device), args.warm, device, args.share)
    return measure_all(rows, device, args)


if __name__ == "__main__":
    sys.exit(main())
