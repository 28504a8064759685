"""Time each of attention's three kernels under each candidate tile, and print the best. All cores compile first."""

import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from rooftile.bench import attention as workload
from rooftile.bench.workload import Case
from rooftile.ops import dispatch
from rooftile.ops.attention import forest, launches
from rooftile.ops.attention.heads import Saved
from rooftile.ops.attention.plans import BOTH_GRADIENTS, AttentionTiles, ScoreTile
from rooftile.ops.attention.reach import Reach, cut_at
from rooftile.runtime.devices import default_device
from rooftile.runtime.launch import Launcher

CASES = [Case("attention", *case) for case in workload.WORKLOADS["attention"].cases if case[1] != "plain"]
CASES.append(Case("attention", (2, 4, 1, 8192, 256), "plain"))
# Each kernel's accumulators, and its tiles of scores.
KERNELS = {"_attend": (1, 1), "_query_gradient": (1, 2), "_key_gradients": (2, 2)}


@dataclass(frozen=True, eq=False)
class OneKernel(Launcher):
    only: str = ""

    def launch(self, kernel, *args, **constants):
        if kernel.fn.__name__ == self.only:
            super().launch(kernel, *args, **constants)


def candidates(kernel, channels):
    """Those whose fp32 values fit the registers, and whose operands might fit shared memory."""
    sums, scores = KERNELS[kernel] if channels <= BOTH_GRADIENTS else (1, KERNELS[kernel][1])
    for (rows, warps), cols, stages in itertools.product([(64, 4), (128, 4), (128, 8)], [32, 64, 128], [2, 3]):
        registers = rows * (sums * channels + scores * cols) // (32 * warps)
        shared = 2 * channels * (scores * rows + 2 * stages * cols)
        if 64 <= registers <= 200 and shared <= 227 * 1024:
            yield ScoreTile(rows, cols, warps, stages)


@cache
def problem(case):
    device = default_device()
    inputs = {name: x.detach() for name, x in workload._inputs(case, device).items()}
    options, q = workload._options(case, device), inputs["q"]
    cuts = cut_at(options["cu_seqlens"], q.shape[2]) if "cu_seqlens" in options else ()
    table = forest.from_parents(options["parents"], cuts[0]) if "parents" in options else None
    reach = Reach(True, options.get("window"), *cuts, forest=table)
    how = reach, launches.Scoring(q.shape[3] ** -0.5, options.get("softcap"))
    saved = Saved(q, inputs["k"], inputs["v"], torch.randn_like(q), torch.full(q.shape[:3], 12.0, device=device))
    sinks = inputs["sinks"].float() if "sinks" in inputs else None
    return saved, sinks, how, (*map(torch.empty_like, saved[:3]), torch.stack([saved.lse] * 2, -1))


def launch(case, kernel, tile):
    """It returns a function that launches again, or None if the tile does not fit."""
    (saved, sinks, how, gradients), own = problem(case), dispatch.ATTENTION.launcher("triton", default_device())
    launcher = OneKernel(own.kernels, own.device, own.profile, AttentionTiles(*[{512: tile}] * 3), only=kernel)
    run = partial(launches.backward, launcher, gradients, saved.q, saved, *how, [True] * 3 + [sinks is not None])
    if kernel == "_attend":
        run = partial(launches.forward, launcher, saved[3:], *saved[:3], sinks, *how)
    try:
        run()
    except OutOfResources:
        return None
    return run


def compile_one(task):
    launch(*task)


def main():
    cases = [case for case in CASES if case.variant in sys.argv[1:] or not sys.argv[1:]]
    groups = [[(case, k, tile) for tile in candidates(k, case.shape[4])] for case in cases for k in KERNELS]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_one, itertools.chain(*groups)))
    for group in groups:
        runs = {task[2]: launch(*task) for task in group}
        times = sorted((do_bench(run, 2, 8, return_mode="median"), tuple(tile)) for tile, run in runs.items() if run)
        print(
            group[0][0].title, group[0][1], *(f"{ms:.3f} {tile}".replace(", ", ",") for ms, tile in times), flush=True
        )


if __name__ == "__main__":
    main()
