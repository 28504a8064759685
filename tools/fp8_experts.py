"""Time `moe` with the four products that read its weights in FP8, to see what that could gain at best.

The casts are real, with one scale a tensor, but no product is scaled back. So only the times mean something.
"""

from unittest.mock import patch

import torch
from kernel_times import stepper

from rooftile.bench import timing
from rooftile.bench.providers import WORKLOADS
from rooftile.bench.steps import kernels
from rooftile.bench.workload import Case
from rooftile.ops.fp8.launches import Cast
from rooftile.ops.fp8.op import amax, quantize
from rooftile.ops.moe import launches
from rooftile.runtime.devices import default_device

# Tokens, hidden size, inner size, experts, and those chosen.
CASES = {
    "Qwen3-30B-A3B": Case("moe", (8192, 2048, 768, 128, 8)),
    "Qwen3-30B-A3B, four times the tokens": Case("moe", (32768, 2048, 768, 128, 8)),
    "GPT-OSS-20B": Case("moe", (4096, 2880, 2880, 32, 4), "gpt-oss"),
    "GPT-OSS-20B, four times the tokens": Case("moe", (16384, 2880, 2880, 32, 4), "gpt-oss"),
    "Mixtral-8x7B": Case("moe", (8192, 4096, 14336, 8, 2)),
}
CAST = Cast(torch.float8_e4m3fn, atomic=False)
CASTS = "_magnitudes", "_finish", "_cast"


def in_fp8():
    launch, amaxes = launches._launch, {}

    def cast_weight(weight):
        """Its terms must be adjacent. Backward takes the amax that forward left."""
        key, (experts, outputs, inputs) = weight.data_ptr(), weight.shape
        largest = amaxes.pop(key) if key in amaxes else amaxes.setdefault(key, amax(weight))
        if weight.stride(2) == 1:
            return quantize("triton", weight, largest, CAST, [True, False]).data
        transposed = quantize("triton", weight.mT, largest, CAST, [False, True]).transposed
        return transposed.view(outputs, experts, inputs).transpose(0, 1)

    def cast_and_launch(launcher, tile, starts, product, *args, **ending):
        # A single column is the bias's share of the routing weights' gradient.
        if product.weight.shape[1] > 1:
            x = product.x._replace(data=quantize("triton", product.x.data, None, CAST, [True, False]).data)
            product = product._replace(x=x, weight=cast_weight(product.weight))
            tile = tile._replace(depth=2 * tile.depth)
        launch(launcher, tile, starts, product, *args, **ending)

    return patch.object(launches, "_launch", cast_and_launch)


def figures(step, device):
    found = kernels.by_name(step, device)
    products, casts = (sum(found[n].ms for n in names if n in found) for names in (["_grouped_product"], CASTS))
    return f"{timing.median_ms(step, device, 0.2).device:.2f} ms (products {products:.2f}, casts {casts:.2f})"


def main():
    device, workload = default_device(), WORKLOADS["moe"]
    for name, case in CASES.items():
        step = stepper(workload.ours(case), workload.inputs(case, device))
        plain = figures(step, device)
        with in_fp8():
            step()
            print(f"{name}: bf16 {plain}, FP8 {figures(step, device)}", flush=True)


if __name__ == "__main__":
    main()
