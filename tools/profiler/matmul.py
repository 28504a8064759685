"""Time some cases or jobs with the matmuls in Gluon, and with the kernels that run in their place elsewhere.

The two take turns in one process, so that both are timed at the card's power limit. They differ only on Hopper.
"""

from functools import partial
from unittest.mock import patch

from profiler.against import DEVICE, ON_CPU, in_turns, job_step, op_step
from rooftile.bench import timing
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.steps.jobs import JOBS
from rooftile.bench.unchecked import cases
from rooftile.bench.workload import Case
from rooftile.runtime import hopper

NAMES = ["lora_linear", "moe", "grouped_linear", "dense", "lora"]


def steps_of(name):
    """Yield the title and the step of each case that a name stands for."""
    if name in JOBS and name not in OP_WORKLOADS:
        yield (
            name,
            job_step("rooftile", Case("training_step", (2, 32, 64, 2, 512) if ON_CPU else JOBS[name].shape, name)),
        )
        return
    workload = OP_WORKLOADS[op := name.partition(":")[0]]
    for case in [Case(op, workload.cpu_shape, "plain", "float32")] if ON_CPU else cases(name):
        yield case.title, op_step("rooftile", case, workload.inputs(case, DEVICE))


def without_gluon(step):
    with patch.object(hopper, "runs_on", lambda launcher: False):
        step()


def configure(parser):
    parser.add_argument("names", nargs="*", default=NAMES, help="cases of ops, or jobs (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing (default: %(default)s)")


def run(args):
    measure = partial(timing.median_ms, device=DEVICE, seconds=args.seconds)
    print("Milliseconds on the device, then on the host: without Gluon, with it, and their ratio")
    for title, step in (pair for name in args.names for pair in steps_of(name)):
        in_turns(title, [partial(without_gluon, step), step], measure, 1)
        del step
        timing.free_memory(DEVICE)
