"""Time the row ops over many widths and row counts, and list the shapes at which eager or compiled PyTorch is faster.

Forward and backward are replayed in a CUDA graph, so host time plays no part. Workers compile side by side, and then
take turns at the GPU. An op may be followed by candidate tiles, as the tuner takes them:

    python -m profiler sweep softmax rms_norm 'rms_norm@unaligned=(1024, 4, 4096, 8)'
"""

import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tune.candidates import tried

from rooftile.bench import timing, turns
from rooftile.bench.providers import WORKLOADS
from rooftile.bench.unchecked import stepper
from rooftile.bench.workload import Case
from rooftile.runtime.devices import default_device

ALIGNED = [64, 128, 576, 896, 1152, 2048, 3072, 5120, 8192, 12288, 20000, 32768, 131072]
UNALIGNED = [100, 127, 250, 333, 1002, 1023, 1500, 2001, 4099, 9001, 50257]
# These two ops get every shape. The others share their plans, and so get fewer.
THOROUGH = ["softmax", "rms_norm"]
OTHERS = ["add_rms_norm", "layer_norm", "dyt", "poly_norm", "swiglu", "tvd"]
FEW_WIDTHS = [250, 576, 1023, 4099, 8192]
# The elements in an input. The smaller size is about the least that fills a GPU.
SIZES = [2**26, 2**24]
MARGIN = 1.05


def cases(ops, chosen_widths, chosen_sizes):
    for op in ops:
        widths, sizes = (sorted(ALIGNED + UNALIGNED), SIZES) if op in THOROUGH else (FEW_WIDTHS, SIZES[:1])
        yield from (
            Case(op, (size // width, width)) for width in chosen_widths or widths for size in chosen_sizes or sizes
        )


def step_of(case, function):
    return stepper(function, WORKLOADS[case.op].inputs(case, default_device()))


def microseconds(step):
    device = default_device()
    if device.type != "cuda":
        return round(1e3 * timing.median_ms(step, device, 0).device, 1)
    flush = torch.empty(2**28, dtype=torch.uint8, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        step()
        graph.capture_end()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(11)]
    for start, end in pairs:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return round(1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs), 1)


def providers(case, candidates):
    """Return each provider's function, and the candidate that it runs under, by the provider's name."""
    workload = WORKLOADS[case.op]
    eager, ours = workload.eager(case), workload.ours(case)
    found = {"rooftile": (ours, ""), "eager": (eager, ""), "compile": (torch.compile(eager, dynamic=False), "")}
    return found | {candidate: (ours, candidate) for op, _, candidate in candidates if op == case.op and candidate}


def each_step(case, functions, use):
    results = {}
    for name, (function, candidate) in functions.items():
        with tried(case.op, "triton", candidate):
            results[name] = use(step_of(case, function))
    return results


def work(share, candidates, compiled, turn, beside):
    torch._dynamo.config.recompile_limit = 1000
    functions = {case: providers(case, candidates) for case in share}
    for case in share:
        each_step(case, functions[case], lambda step: None)
        torch.cuda.empty_cache()
    compiled.wait()
    with turn, turns.alone(beside):
        times = {}
        for case in share:
            # The first timing after a rest is a few percent slow.
            for _ in range(2):
                times[case.title] = each_step(case, functions[case], microseconds)
        torch.cuda.empty_cache()
    return times


def configure(parser):
    parser.add_argument("ops", nargs="*", default=THOROUGH + OTHERS)
    parser.add_argument("--output", type=Path, default=Path("sweep.json"), help="microseconds by case and provider")
    parser.add_argument("--widths", type=int, nargs="+", help="in place of each op's own widths")
    parser.add_argument("--sizes", type=int, nargs="+", help="the elements in an input, in place of each op's own")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()))
    parser.add_argument(
        "--beside", type=Path, metavar="FILE", help="lists the process groups to stop: see bench/turns.py"
    )


def run(args):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    candidates, context = [text.partition("@") for text in args.ops], multiprocessing.get_context("spawn")
    todo = list(cases(dict.fromkeys(op for op, _, _ in candidates), args.widths, args.sizes))
    with context.Manager() as manager, ProcessPoolExecutor(args.workers, context) as pool:
        shared = candidates, manager.Barrier(args.workers, timeout=1800), manager.Lock(), args.beside
        jobs = [pool.submit(work, todo[i :: args.workers], *shared) for i in range(args.workers)]
        found = {title: times for job in jobs for title, times in job.result().items()}
    rows = [f" {json.dumps(case.title)}: {json.dumps(found[case.title])}" for case in todo]
    args.output.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    for case in todo:
        if found[case.title]["rooftile"] > MARGIN * min(found[case.title].values()):
            print(case.title, found[case.title])
