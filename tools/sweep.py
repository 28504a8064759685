"""Look for cliffs: the row ops' GPU time over widths and row counts, beside eager PyTorch and torch.compile.

Forward and backward are replayed in a CUDA graph, so host time plays no part. Workers compile side by side, and then
take turns at the GPU.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from kernel_times import stepper

from rooftile.bench.providers import WORKLOADS
from rooftile.bench.workload import Case

WIDTHS = [64, 127, 128, 256, 512, 768, 1023, 2048, 3072, 4099, 8192, 12288, 20000, 32768, 50257, 131072, 262144]
# The other ops share their plans with these two, and get fewer shapes.
THOROUGH = ["softmax", "rms_norm"]
OTHERS = ["add_rms_norm", "dyt", "poly_norm", "swiglu", "tvd"]
PROVIDERS = ["rooftile", "eager", "compile"]
FULL = 2**26


def cases(ops):
    for op in ops:
        widths, rows = (WIDTHS, [1, 16, 256]) if op in THOROUGH else ([64, 4099, 8192, 262144], [1, 64])
        yield from (Case(op, (n, width)) for width in widths for n in dict.fromkeys([*rows, FULL // width]))


def step_of(case, function):
    return stepper(function, WORKLOADS[case.op].inputs(case, torch.device("cuda")))


def microseconds(step, flush):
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


def work(share, providers, compiled, turn):
    torch._dynamo.config.recompile_limit = 1000
    functions = {}
    for case in share:
        workload = WORKLOADS[case.op]
        eager = workload.eager(case)
        known = {"rooftile": workload.ours(case), "eager": eager, "compile": torch.compile(eager, dynamic=False)}
        functions[case] = {name: known[name] for name in providers}
        for function in functions[case].values():
            step_of(case, function)
        torch.cuda.empty_cache()
    compiled.wait()
    with turn:
        flush = torch.empty(2**28, dtype=torch.uint8, device="cuda")
        times = {c.title: {n: microseconds(step_of(c, f), flush) for n, f in functions[c].items()} for c in share}
        torch.cuda.empty_cache()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", default=THOROUGH + OTHERS)
    parser.add_argument("--provider", action="append", choices=PROVIDERS)
    parser.add_argument("--output", type=Path, default=Path("sweep.json"), help="microseconds by case and provider")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()))
    args = parser.parse_args()

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    todo, context = list(cases(args.ops)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(args.workers, context) as pool:
        shared = args.provider or PROVIDERS, manager.Barrier(args.workers, timeout=1800), manager.Lock()
        jobs = [pool.submit(work, todo[i :: args.workers], *shared) for i in range(args.workers)]
        found = {title: times for job in jobs for title, times in job.result().items()}
    rows = [f" {json.dumps(case.title)}: {json.dumps(found[case.title])}" for case in todo]
    args.output.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    for case in todo:
        if found[case.title].get("rooftile", 0) > 1.1 * min(found[case.title].values()):
            print(case.title, found[case.title])


if __name__ == "__main__":
    main()
