"""Time some cases of the benchmark with no check, and list where their GPU time goes, kernel by kernel. For example:

python tools/kernel_times.py moe attention:packed --provider rooftile-triton --provider flex-attention
python tools/kernel_times.py training_step:lora training_step:dense:1x16x576x30x49152
"""

import argparse
import statistics
import traceback
from contextlib import contextmanager
from dataclasses import replace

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
from rooftile.runtime.devices import default_device


@contextmanager
def op_step(case, function, device, ceilings, seconds):
    """Forward and backward, and a line of its figures."""
    step = stepper(function, inputs := OP_WORKLOADS[case.op].inputs(case, device))
    ms, host = timing.median_ms(step, device, seconds)
    ratio = ms / 1e3 / OP_WORKLOADS[case.op].floors(case, inputs, ceilings)[-1]
    yield (
        step,
        f"{ms:.3f} ms, {ratio:.2f} of the floor, host {host:.2f} ms, {timing.peak_memory(step, device) >> 20} MiB",
    )


@contextmanager
def training_step(case, speed_up, device, ceilings, seconds):
    trainer, batch = Trainer(case, device), new_batch(case, Shape(*case.shape).length).to(device)
    with speed_up(trainer.model):
        trainer.step(batch)
        torch.accelerator.reset_peak_memory_stats()
        count = max(2, int(1e3 * seconds / statistics.fmean(time_steps(trainer, [batch]))))
        ms, host = time_steps(trainer, [batch] * count)
        peak = torch.accelerator.max_memory_allocated() / 2**30
        yield lambda: trainer.step(batch), f"{ms:.1f} ms, host {host:.1f} ms, {peak:.2f} GiB"


def report(case, provider, device, ceilings, args):
    prepare = op_step if case.op in OP_WORKLOADS else training_step
    with prepare(case, providers(case.op, device)[provider](case), device, ceilings, args.seconds) as (step, figures):
        found = kernels.by_name(step, device) if args.lines else {}
    total = f"; {sum(x.ms for x in found.values()):.2f} ms in {sum(x.launches for x in found.values())} launches"
    print(f"{case.title}, {provider}: {figures}{total * bool(found)}")
    for name in sorted(found, key=lambda name: -found[name].ms)[: args.lines]:
        print(f"  {found[name].ms:8.3f} {found[name].launches:5} {name.replace('at::native::', '')[:150]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="OP[:VARIANT[:SHAPE]]")
    parser.add_argument("--provider", action="append", help="repeatable (default: rooftile-triton)")
    parser.add_argument("--lines", type=int, default=25, help="of kernels; 0 leaves the profiler off")
    parser.add_argument("--layers", type=int, help="cut each model to this many")
    parser.add_argument("--seconds", type=float, default=0.3)
    args = parser.parse_args()
    device = default_device()
    ceilings = timing.measure_ceilings(device, torch.bfloat16, args.seconds)
    print(f"{ceilings.bytes_per_s / 1e12:.2f} TB/s, {ceilings.flops_per_s / 1e12:.0f} TFLOP/s")
    for case in [case for text in args.cases for case in cases(text)]:
        if args.layers and case.op not in OP_WORKLOADS:
            case = replace(case, shape=Shape(*case.shape)._replace(layers=args.layers))
        for provider in args.provider or ["rooftile-triton"]:
            if provider not in providers(case.op, device) or not WORKLOADS[case.op].takes(case, provider):
                continue
            try:
                report(case, provider, device, ceilings, args)
            except Unavailable as error:
                print(f"{case.title}, {provider}: {error}")
            except Exception:
                print(f"{case.title}, {provider} failed:\n{traceback.format_exc()}")
            timing.free_memory(device)


if __name__ == "__main__":
    main()
