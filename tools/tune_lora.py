"""Time the adapters' kernels over one layer of Qwen3-8B under each candidate tile. All cores compile first."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch
from triton.runtime.errors import OutOfResources

from rooftile.bench.timing import median_ms
from rooftile.ops import dispatch
from rooftile.ops.lora import launches
from rooftile.ops.lora.plans import StreamTile
from rooftile.runtime.devices import default_device

TOKENS, RANK = 4096, 16
# The width of each input, and of the outputs that share it.
GROUPS = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (12288, 12288)), (12288, (4096,))]
REDUCE_TILES = [
    *[(128, 64, 4, 4, 2), (128, 64, 4, 4, 1), (128, 128, 8, 4, 1), (128, 64, 8, 5, 2)],
    *[(64, 128, 4, 4, 2), (64, 128, 4, 3, 4), (64, 64, 4, 6, 3), (64, 256, 4, 3, 2)],
]
EXPAND_TILES = [
    *[(64, 128, 4, 3, 4), (64, 128, 4, 3, 2), (64, 128, 4, 1, 8), (64, 64, 4, 3, 6), (64, 64, 4, 4, 4)],
    *[(128, 64, 8, 3, 2), (128, 64, 4, 3, 4), (128, 128, 8, 3, 2), (32, 128, 4, 3, 8)],
    *[(64, 64, 4, 1, 8), (64, 128, 8, 3, 3)],
]
GRADIENT_TILES = [(64, 64, 4, 6), (128, 64, 4, 4), (128, 32, 4, 6), (256, 32, 4, 4), (256, 64, 4, 3), (128, 128, 4, 3)]
# What is timed, the field of `LoraTiles` that changes, and its value. With no `reduce`, one launch does both phases.
CANDIDATES = [
    *[(kind, "reduce", tile) for kind in ("forward", "backward") for tile in [None, *REDUCE_TILES]],
    *[(kind, "expand", tile) for kind in ("forward", "backward") for tile in EXPAND_TILES],
    *[("gradients", "gradients", tile) for tile in GRADIENT_TILES],
]


@cache
def problem(inputs, widths):
    random = partial(torch.randn, device=default_device())
    x, *ys = (random(TOKENS, width).bfloat16() for width in (inputs, *widths))
    a, b = [random(RANK, inputs) for _ in widths], [random(width, RANK) for width in widths]
    adapters = launches.Adapters(a, b, [None] * len(widths), [1e-4] * len(widths))
    return x, ys, adapters, random(len(widths), TOKENS, RANK).bfloat16()


def launch(kind, field, tile, group):
    """It returns a function that launches again, or None if the tile does not fit."""
    x, ys, adapters, reduced = problem(*group)
    own = dispatch.LORA.launcher("triton", default_device())
    launcher = replace(own, tiles=own.tiles._replace(**{field: tile and StreamTile(*tile)}))
    run = partial(launches.update, launcher, reduced, x, ys, adapters, kind == "backward")
    if kind == "gradients":
        out = [torch.empty_like(m) for pair in zip(adapters.a, adapters.b, strict=True) for m in pair]
        run = partial(launches.gradients, launcher, out, ys, launches.Sums(x, reduced, reduced), adapters)
    try:
        run()
    except OutOfResources:
        return None
    return run


def compile_one(task):
    launch(*task)


def compile_all(processes=None):
    tasks = [(*candidate, group) for candidate in CANDIDATES for group in GROUPS[:3]]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_one, tasks))


def time_all():
    for candidate in CANDIDATES:
        if all(runs := [launch(*candidate, group) for group in GROUPS]):
            times = [microseconds(run) for run in runs]
            print(*candidate, sum(times), "us:", *times, flush=True)


def microseconds(run):
    return round(1e3 * median_ms(run, default_device(), 0.003).device)


if __name__ == "__main__":
    compile_all()
    time_all()
