"""Fill Inductor's and Triton's caches on disk for `rooftile bench training_step`, in many processes at once.

Every job keeps its batch and its widths, but its model is cut so that a dozen fit on the card. Each provider is checked
on the way, and each failure is printed with its traceback. The times are cold, and from a shared card.
"""

import argparse
import os
import sys
import time
import traceback
from dataclasses import replace
from fnmatch import fnmatch
from typing import NamedTuple

import torch
import workers
from tune.candidates import candidate_of
from workers import GIB

from rooftile.bench import timing
from rooftile.bench.providers import WORKLOADS, providers
from rooftile.bench.results import Measurement
from rooftile.bench.steps.jobs import DEFAULT_JOBS, JOBS, Shape, new_batch, new_model
from rooftile.bench.steps.measure import lengths, measure
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.unchecked import stepper
from rooftile.bench.workload import Case, Unavailable
from rooftile.runtime.devices import default_device

OP = "training_step"
# The providers that take longest to compile come first.
PROVIDERS = [
    *("torch-compile-flex", "torchao-compile", "torch-compile", "torch-compile-graphs"),
    *("rooftile-triton-compiled", "rooftile-triton", "liger-triton", "torch-eager"),
]
# The providers whose loss has kernels of its own, and the bytes that each holds for a logit.
HEADS = {"torch-compile": 6, "rooftile-triton": 1, "liger-triton": 1}
FEW_CLASSES = 4096
# Liger's experts autotune over some 200 variants of their kernels, which this many tasks share out.
LIGER_SLICES = 6


class Task(NamedTuple):
    case: Case
    provider: str
    #: "layers" runs the whole benchmark on two layers and a small head. "head" runs the real head on one layer.
    #: "op" runs a single op once.
    part: str
    liger_slice: int = 0


def tasks(jobs, names, device):
    found, on_cpu = [], device.type == "cpu"
    for provider in names:
        for job in jobs:
            shape = Shape(*WORKLOADS[OP].cpu_shape) if on_cpu else JOBS[job].shape
            case = Case(OP, shape, job, "float32" if on_cpu else "bfloat16")
            if not WORKLOADS[OP].takes(case, provider):
                continue
            layers = Task(replace(case, shape=shape._replace(layers=2, classes=FEW_CLASSES)), provider, "layers")
            slices = LIGER_SLICES if (job, provider) == ("moe", "liger-triton") else 1
            found += [layers._replace(liger_slice=number) for number in range(slices)]
            if provider in HEADS:
                found.append(Task(replace(case, shape=shape._replace(layers=1)), provider, "head"))
    # By the time that a head runs, its layer is in the cache.
    return sorted(found, key=lambda task: task.part == "head")


def bytes_needed(task):
    """Return a generous estimate of the task's memory."""
    shape = task.case.shape
    if task.part == "op":
        return GIB + op_bytes(task.case)
    try:
        model = new_model(task.case, torch.device("meta"))
    except Unavailable:
        return 0
    # A weight that trains has a gradient, and beyond a "head" task two moments as well.
    copies = 2 if task.part == "head" else 4
    weights = sum(p.nbytes * (copies if p.requires_grad else 1) for p in model.parameters())
    per_token = 150_000 * shape.layers + shape.classes * (HEADS[task.provider] if task.part == "head" else 14)
    scores = shape.rows * model.config.num_attention_heads * shape.length**2
    eager = model.config._attn_implementation == "eager"
    return GIB + weights + shape.rows * shape.length * per_token + 7 * scores * shape.layers * eager


def op_bytes(case):
    """Estimate an op's memory as a few copies of its inputs, plus the logits that a peer may make of them."""
    inputs = WORKLOADS[case.op].inputs(case, torch.device("meta"))
    logits = 8 * case.shape[0] * case.shape[-1] if case.op.startswith("linear_") else 0
    return max(4 * GIB, 3 * sum(x.nbytes for x in inputs.values()) + logits)


def warm(case, provider, device, task):
    """Run the task in this worker. The result's `reason` holds the text to print."""
    # What is fastest on a shared card is no guide, so Inductor must not keep its picks among a kernel's variants.
    from torch._inductor import config

    config.autotune_local_cache = False
    try:
        if task.part == "op":
            with candidate_of(case.op, provider) as name:
                run_op(case, providers(case.op, device)[name](case), device)
            return Measurement(case, provider, "ok")
        speed_up = providers(OP, device)[provider](case)
        if (case.variant, provider) == ("moe", "liger-triton"):
            keep_slice_of_liger(task.liger_slice)
        if task.part == "head":
            return Measurement(case, provider, "ok", f"first {run_head(case, speed_up, device):.1f} s")
        row = measure(case, provider, speed_up, device, timing.Ceilings(1e12, 1e15), 0)
        if row.status != "ok":
            return row
        launches = "/".join(str(found.launches) + kind[:2] for kind, found in row.step.kernels.items())
        return Measurement(
            case, provider, "ok", f"first {row.step.first_ms / 1e3:.1f} s, error {row.error:.2g} {launches}"
        )
    except Unavailable as error:
        return Measurement(case, provider, "unavailable", str(error))
    except Exception as error:
        return Measurement(case, provider, "failed", f"{type(error).__name__}\n{traceback.format_exc()}")


def keep_slice_of_liger(number):
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            every = vars(kernel).setdefault("every_config", kernel.configs)
            kernel.configs = every[number::LIGER_SLICES] or every
            kernel.cache.clear()


def run_op(case, function, device):
    """Run forward alone and then with backward, since the two compile separately."""
    inputs = WORKLOADS[case.op].inputs(case, device)
    function(**{name: x.detach() for name, x in inputs.items()})
    stepper(function, inputs)


def run_head(case, speed_up, device):
    """Run forward and backward at each length that the benchmark will use, and return the first run's seconds."""
    trainer, plan, seconds = Trainer(case, device), lengths(case, 0), []
    with speed_up(trainer.model):
        for length in dict.fromkeys([case.shape.length, *plan.untimed, *plan.timed, plan.profiled]):
            start = time.perf_counter()
            trainer.loss(new_batch(case, length).to(device)).backward()
            timing.synchronize(device)
            seconds.append(time.perf_counter() - start)
            trainer.model.zero_grad()
    return seconds[0]


def run(todo, processes, device, share=0.85):
    """Run the tasks in `share` of the card's memory. The rest is for CUDA's contexts, and for low estimates."""
    # This setting is not part of any cache's key.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    failures, start = [], time.perf_counter()

    def work(runner, task, last_try):
        row = runner.attempt(warm, task.case, task.provider, task)
        runner.call(timing.free_memory, device)
        if row.reason.startswith("OutOfMemoryError") and not last_try:
            return False
        name = task.case.title if task.part == "op" else task.case.variant
        title = f"{name} {task.provider} {task.part}: {row.status}"
        print(f"{time.perf_counter() - start:3.0f} s {title},", row.reason.partition("\n")[0], flush=True)
        if row.status in ("failed", "wrong"):
            failures.append(f"{title}, {row.reason}")
        return True

    workers.run(todo, work, bytes_needed, processes, device, share)
    print(*failures, f"{len(failures)} went wrong, in {time.perf_counter() - start:.0f} s.", sep="\n\n")
    return int(bool(failures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(DEFAULT_JOBS)} (default: all)")
    parser.add_argument("--provider", default="*", metavar="PATTERN", help="only these, such as 'rooftile-*'")
    parser.add_argument("--processes", type=int, default=min(12, os.cpu_count()))
    args = parser.parse_args()
    for job in set(args.jobs) - set(DEFAULT_JOBS):
        parser.error(f"there is no job {job}")
    device, names = default_device(), [name for name in PROVIDERS if fnmatch(name, args.provider)]
    return run(tasks(args.jobs or DEFAULT_JOBS, names, device), args.processes, device)


if __name__ == "__main__":
    sys.exit(main())
