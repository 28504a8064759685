"""Time the adapters' kernels over one layer of Qwen3-8B under each candidate tile. All cores compile first."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from rooftile.ops import dispatch
from rooftile.ops.lora import launches
from rooftile.ops.lora.plans import StreamTile, Tiles
from rooftile.runtime.devices import default_device

TOKENS, RANK = 4096, 16
# The width of each input, and of the outputs that share it.
GROUPS = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (12288, 12288)), (12288, (4096,))]
UPDATE_TILES = [
    StreamTile(rows, cols, warps, stages)
    for (rows, warps), (cols, stages) in itertools.product(
        [(16, 2), (16, 4), (32, 4), (32, 8), (64, 4)], [(64, 6), (128, 3), (128, 5), (256, 3)]
    )
]
GRADIENT_TILES = [
    StreamTile(rows, cols, 4, stages) for rows, cols, stages in itertools.product([64, 128], [32, 64], [4, 6])
]
CANDIDATES = {"forward": UPDATE_TILES, "backward": UPDATE_TILES, "gradients": GRADIENT_TILES}


@cache
def problem(inputs, widths):
    random = partial(torch.randn, device=default_device())
    x, *ys = (random(TOKENS, width).bfloat16() for width in (inputs, *widths))
    a, b = [random(RANK, inputs) for _ in widths], [random(width, RANK) for width in widths]
    adapters = launches.Adapters(a, b, [None] * len(widths), [1e-4] * len(widths))
    return x, ys, adapters, random(len(widths), TOKENS, RANK).bfloat16()


def launch(kind, tile, group):
    """It returns a function that launches again, or None if the tile does not fit."""
    x, ys, adapters, reduced = problem(*group)
    launcher = replace(dispatch.LORA.launcher("triton", default_device()), tiles=Tiles(tile, tile))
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


def main():
    tasks = [(kind, tile, group) for kind, tiles in CANDIDATES.items() for tile in tiles for group in GROUPS[:3]]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_one, tasks))
    for kind, tiles in CANDIDATES.items():
        runs = {tile: [launch(kind, tile, group) for group in GROUPS] for tile in tiles}
        times = {
            tile: [round(1e3 * do_bench(run, 1, 4, return_mode="median")) for run in found]
            for tile, found in runs.items()
            if all(found)
        }
        for tile in sorted(times, key=lambda tile: sum(times[tile])):
            print(kind, tuple(tile), sum(times[tile]), "us:", *times[tile], flush=True)


if __name__ == "__main__":
    main()
