"""Time the FP8 MLP's passes under candidate tiles, each against the floor that its traffic sets."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from triton.testing import do_bench

import rooftile
from rooftile.bench.timing import measure_ceilings
from rooftile.ops import dispatch
from rooftile.ops.fp8 import gated
from rooftile.ops.fp8.scaling import scaling
from rooftile.runtime.devices import default_device
from rooftile.runtime.tiling import RowTile

SHAPE = 16384, 8192
WHOLE = [
    RowTile(block, warps, block, per_core=waves * 64 // warps)
    for (block, warps), waves in itertools.product([(2048, 4), (4096, 8), (4096, 16), (8192, 16)], [1, 4])
]
PLAIN = [RowTile(block, warps, widest) for block, warps in [(2048, 4), (4096, 8), (4096, 4)] for widest in (128, 512)]
BOTH = [
    RowTile(block, warps, widest)
    for block, warps in [(2048, 4), (4096, 4), (4096, 8), (8192, 8), (8192, 16), (16384, 16)]
    for widest in (64, 128)
]


def candidates(device):
    """The name of each pass, a tile, the bytes that it moves for an element, and a call."""
    launcher, recipe = dispatch.FP8.launcher("triton", device), scaling(rooftile.Fp8Recipe(), "triton", device)
    gating, scales = gated.GatedCast(False, recipe.cast, recipe.gradient_cast), torch.ones(6, device=device)
    gate, up, grad = torch.randn(3, *SHAPE, device=device, dtype=torch.bfloat16)
    product, *gradients = [torch.empty_like(gate, dtype=c.dtype) for c in [recipe.cast, *[recipe.gradient_cast] * 4]]

    def magnitudes(tile, grad):
        tuned = replace(launcher, tiles=launcher.tiles._replace(gated_whole=tile))
        return lambda: gated._magnitudes(tuned, (gate, up, grad), gating)

    def cast(tile, grad, out):
        return lambda: gated._cast(launcher, tile, out, (gate, up, grad), scales, gating)

    yield from (("amax", tile, 4, magnitudes(tile, None)) for tile in WHOLE)
    yield from (("amax, backward", tile, 6, magnitudes(tile, grad)) for tile in WHOLE)
    yield from (("cast", tile, 5, cast(tile, None, [product, *[None] * 5])) for tile in PLAIN)
    yield from (("cast, backward", tile, 11, cast(tile, grad, [None, product, *gradients])) for tile in BOTH)


def main():
    device = default_device()
    found, rate = list(candidates(device)), measure_ceilings(device, torch.bfloat16, 0.05).bytes_per_s
    # They compile side by side.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda candidate: candidate[3](), found))
    for name, tile, traffic, call in found:
        ms = do_bench(call, 3, 15, return_mode="median")
        print(f"{name:15} {tile[:4]!s:24} {ms:.3f} ms, {ms / (1e3 * traffic * SHAPE[0] * SHAPE[1] / rate):.2f}")


if __name__ == "__main__":
    main()
