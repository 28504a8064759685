"""Time this checkout against an earlier one, in turns and in one process, so that both get the same card and host.

mkdir /tmp/before && git archive REVISION src | tar -xC /tmp/before
python -m profiler against /tmp/before [OP[:VARIANT[:SHAPE]] or JOB ...]
"""

import importlib
import itertools
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from rooftile.bench import timing
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.steps.jobs import JOBS, new_batch
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.unchecked import cases, stepper
from rooftile.bench.workload import Case
from rooftile.runtime.devices import default_device

PACKAGES = "earlier", "rooftile"
DEVICE = default_device()
ON_CPU = DEVICE.type == "cpu"


def import_as_earlier(checkout, folder):
    """Copy the checkout's package as `earlier`, so that its modules and operators do not clash with ours."""
    source = checkout / "src/rooftile"
    for path in source.rglob("*.py"):
        copy = folder / "earlier" / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"\brooftile\b", "earlier", path.read_text()))
    sys.path.insert(0, str(folder))


def op_step(package, case, inputs):
    return stepper(importlib.import_module(f"{package}.bench.providers").WORKLOADS[case.op].ours(case), inputs)


def job_step(package, case):
    trainer, job, library = Trainer(case, DEVICE), JOBS[case.variant], importlib.import_module(package)
    # Only the options that are set are passed, since an earlier `patch` may lack the others.
    options = {"checkpoint": job.checkpoint} if job.checkpoint else {}
    if job.fp8:
        # Each package accepts only its own class of recipe.
        options["fp8"] = library.Fp8Recipe(**vars(job.fp8))
    library.patch(trainer.model, **options)
    return partial(trainer.step, new_batch(case, case.shape[1]).to(DEVICE))


def with_memory(measure, step):
    """Return the step's times, and the GiB that it takes beyond what is held between steps."""
    return *measure(step), timing.peak_memory(step, DEVICE) / 2**30


def in_turns(title, steps, measure, turns):
    found = [[], []]
    for side in [0, 1, 1, 0] * turns:
        found[side].append(measure(steps[side]))
    old, new = ([statistics.median(figures) for figures in zip(*side, strict=True)] for side in found)
    cells = (f"{a:9.4g} {b:9.4g} {b / a:5.2f}" for a, b in zip(old, new, strict=True))
    print(f"{title:58}", *cells, sep="  |", flush=True)


def with_changing_lengths(turns):
    """Compare the host's time for a small norm whose row count is new at each call, as in a packed batch."""
    lengths, x, weight = itertools.count(1), torch.randn(2**15, 64, device=DEVICE), torch.ones(64, device=DEVICE)

    def measure(function):
        inputs = [x[:rows].requires_grad_() for rows in itertools.islice(lengths, 300)]
        start = time.perf_counter()
        for input in inputs:
            torch.autograd.grad(function(input, weight), (input, weight), input)
        return [1e3 * (time.perf_counter() - start) / len(inputs)]

    functions = [importlib.import_module(package).rms_norm for package in PACKAGES]
    weight.requires_grad_()
    for function in functions:
        measure(function)
    in_turns("rms_norm at a new length each call: host only", functions, measure, turns)


def configure(parser):
    parser.add_argument("checkout", type=Path)
    parser.add_argument("names", nargs="*", help="ops, jobs of training_step, or 'lengths' (default: every op)")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each timing (default: %(default)s)")
    parser.add_argument("--turns", type=int, default=1, help="each turn times both checkouts twice")


def run(args):
    measure = partial(timing.median_ms, device=DEVICE, seconds=args.seconds)
    print("Milliseconds on the device, then on the host, and a job's GiB: earlier, now, and their ratio")
    with tempfile.TemporaryDirectory() as folder:
        import_as_earlier(args.checkout, Path(folder))
        known = importlib.import_module("earlier.bench.providers").WORKLOADS
        for name in args.names or [op for op in OP_WORKLOADS if op in known]:
            if name == "lengths":
                with_changing_lengths(args.turns)
            elif name in JOBS:
                case = Case("training_step", (2, 32, 64, 2, 512) if ON_CPU else JOBS[name].shape, name)
                in_turns(name, [job_step(x, case) for x in PACKAGES], partial(with_memory, measure), args.turns)
            else:
                workload = OP_WORKLOADS[op := name.partition(":")[0]]
                for case in [Case(op, workload.cpu_shape, "plain", "float32")] if ON_CPU else cases(name):
                    if case.variant not in known[op].variants:
                        continue
                    inputs = workload.inputs(case, DEVICE)
                    in_turns(case.title, [op_step(package, case, inputs) for package in PACKAGES], measure, args.turns)
            timing.free_memory(DEVICE)
