"""Time some cases of the benchmark, and list where their GPU time goes, kernel by kernel. For example:

python -m profiler kernels moe:fp8 attention:packed --provider rooftile-triton --provider flex-attention
python -m profiler kernels training_step:lora training_step:dense:1x16x576x30x49152
"""

import statistics
import traceback
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from rooftile.bench import timing
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.providers import WORKLOADS, providers
from rooftile.bench.steps import kernels
from rooftile.bench.steps.jobs import Shape, new_batch
from rooftile.bench.steps.measure import time_steps
from rooftile.bench.steps.trainer import Trainer
from rooftile.bench.unchecked import cases, stepper
from rooftile.bench.workload import Unavailable
from rooftile.layer import graphs
from rooftile.runtime.devices import default_device


@contextmanager
def timed_step(case, provider, device, ceilings, seconds):
    """Yield a function that runs one step of the op or the job, and a line of its figures."""
    function = providers(case.op, device)[provider](case)
    if case.op in OP_WORKLOADS:
        step = stepper(function, inputs := OP_WORKLOADS[case.op].inputs(case, device))
        (ms, host), peak = timing.median_ms(step, device, seconds), timing.peak_memory(step, device)
        ratio = ms / 1e3 / OP_WORKLOADS[case.op].floors(case, inputs, ceilings)[-1]
        yield step, f"{ms:.3f} ms, {ratio:.2f} of the floor, host {host:.2f} ms, {peak >> 20} MiB"
        return
    trainer = Trainer(case, device, ours=provider.startswith("rooftile"))
    batch = new_batch(case, Shape(*case.shape).length).to(device)
    with function(trainer.model):
        step = partial(trainer.step, batch)
        for _ in range(graphs.EAGER_CALLS + 1):
            step()
        count = max(2, int(1e3 * seconds / statistics.fmean(time_steps(trainer, [batch]))))
        ms, host = time_steps(trainer, [batch] * count)
        peak = timing.peak_memory(step, device) + timing.allocated(device)
        yield step, f"{ms:.1f} ms, host {host:.1f} ms, {peak / 2**30:.2f} GiB"


def report(case, provider, device, ceilings, args):
    with timed_step(case, provider, device, ceilings, args.seconds) as (step, figures):
        found = kernels.by_name(step, device) if args.lines else {}
    total = f"; {sum(x.ms for x in found.values()):.2f} ms in {sum(x.launches for x in found.values())} launches"
    print(f"{case.title}, {provider}: {figures}{total * bool(found)}", *kernels.slowest(found, args.lines), sep="\n")


def configure(parser):
    parser.add_argument("cases", nargs="+", metavar="OP[:VARIANT[:SHAPE]]")
    parser.add_argument("--provider", action="append", help="repeatable (default: rooftile-triton)")
    parser.add_argument("--lines", type=int, default=25, help="the kernels to list; 0 turns PyTorch's profiler off")
    parser.add_argument("--layers", type=int, help="cut each model to this many layers")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: %(default)s)")


def run(args):
    device, failed = default_device(), False
    ceilings = timing.measure_ceilings(device, torch.bfloat16, args.seconds)
    print(f"{ceilings.bytes_per_s / 1e12:.2f} TB/s, {ceilings.flops_per_s / 1e12:.0f} TFLOP/s")
    for case in [case for text in args.cases for case in cases(text)]:
        if args.layers and case.op not in OP_WORKLOADS:
            case = replace(case, shape=Shape(*case.shape)._replace(layers=args.layers))
        for provider in args.provider or ["rooftile-triton"]:
            try:
                if provider not in providers(case.op, device) or not WORKLOADS[case.op].takes(case, provider):
                    raise Unavailable("the case has no such provider")
                report(case, provider, device, ceilings, args)
            except Unavailable as error:
                print(f"{case.title}, {provider}: {error}")
            except Exception:
                failed = True
                print(f"{case.title}, {provider} failed:\n{traceback.format_exc()}")
            timing.free_memory(device)
    return int(failed)
