"""Time each matmul of a layer of experts under each candidate tile, for Qwen3-30B-A3B and GPT-OSS-20B."""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from rooftile.ops import dispatch
from rooftile.ops.moe import launches, operators
from rooftile.ops.moe.activation import ExpertActivation, Gating
from rooftile.ops.moe.operands import Product, SortedRows
from rooftile.ops.moe.plans import ProductTile
from rooftile.runtime.devices import default_device

# Tokens, hidden size, inner size, experts, and those chosen.
QWEN, GPT_OSS = (8192, 2048, 768, 128, 8), (4096, 2880, 2880, 32, 4)
# Each is tried with a program for each tile, and with only as many as fit the cores.
TILES = [
    ProductTile(128, 256, 64, 8, 4, per_core=1),
    ProductTile(128, 256, 64, 8, 3, per_core=1),
    ProductTile(256, 128, 64, 8, 4, per_core=1),
    ProductTile(128, 128, 64, 8, 3, per_core=2, registers=128),
    ProductTile(128, 128, 64, 4, 3, per_core=2),
    ProductTile(128, 128, 32, 4, 5, per_core=2),
    ProductTile(64, 256, 32, 4, 5, per_core=2),
    ProductTile(64, 128, 64, 4, 3, per_core=3, registers=168),
]


def steps(sizes, device):
    """The field of `MoeTiles` that each launch uses, and the launch."""
    (tokens, hidden, inner, experts, chosen), oss = sizes, sizes == GPT_OSS

    def new(*shape):
        x = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return x if x.is_cpu else x.normal_(std=shape[-1] ** -0.25)

    def stack(outputs, inputs):
        return new(experts, inputs, outputs).mT if oss else new(experts, outputs, inputs)

    ids = torch.rand(tokens, experts, device=device).topk(chosen).indices
    (starts, slots, order), count = operators.sort(ids, experts), ids.numel()
    up, down = stack(2 * inner, hidden), stack(hidden, inner)
    x, before, act, by_slot = (
        SortedRows(new(tokens, hidden), order),
        new(count, 2 * inner),
        new(count, inner),
        new(count, hidden),
    )
    gating = Gating(ExpertActivation(alpha=1.702, limit=7.0, up_offset=1.0) if oss else ExpertActivation(), oss)
    first, second = (
        Product(x, up, new(experts, 2 * inner) if oss else None),
        Product(SortedRows(act), down, new(experts, hidden) if oss else None),
    )

    def outer(weight, left, right):
        operands = (weight.mT, starts, right, left) if oss else (weight, starts, left, right)
        return "outer_products", launches.sum_outer_products, (torch.empty_like(operands[0]), *operands[1:])

    return [
        ("activate", launches.activate, ((act, before), starts, first, gating)),
        ("multiply", launches.multiply, (by_slot, starts, second, slots)),
        ("multiply", launches.multiply, (act, starts, Product(x, down.mT), None)),
        ("multiply", launches.multiply, (by_slot, starts, Product(SortedRows(before), up.mT), slots)),
        outer(down, x, SortedRows(act)),
        outer(up, SortedRows(before), x),
    ]


def measure(device, time):
    """The microseconds of each launch, by field and tile. A tile that does not fit takes forever."""
    times, own = defaultdict(lambda: defaultdict(list)), dispatch.MOE.launcher("triton", device)
    for sizes in QWEN, GPT_OSS:
        for field, launch, args in steps(sizes, device):
            for tile in TILES + [tile._replace(per_core=0) for tile in TILES]:
                try:
                    spent = time(partial(launch, replace(own, tiles=own.tiles._replace(**{field: tile})), *args))
                except OutOfResources:
                    spent = float("inf")
                times[field][tile].append(spent)
    return times


def microseconds(run):
    return round(1e3 * do_bench(run, 2, 8, return_mode="median"))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    for field, times in measure(default_device(), microseconds).items():
        for tile in sorted(times, key=lambda tile: sum(times[tile])):
            print(field, tuple(tile), sum(times[tile]), "us:", *times[tile])


if __name__ == "__main__":
    main()
