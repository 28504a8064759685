"""Time `moe` in bf16 and in FP8, to find how many tokens an expert needs before FP8 gains."""

from functools import partial

from rooftile.bench import timing
from rooftile.bench.providers import WORKLOADS
from rooftile.bench.steps import kernels
from rooftile.bench.unchecked import stepper
from rooftile.bench.workload import Case
from rooftile.runtime.devices import default_device

# Hidden size, inner size, experts and those chosen, and the benchmark's variant.
MODELS = {
    "Qwen3-30B-A3B": ((2048, 768, 128, 8), "plain"),
    "GPT-OSS-20B": ((2880, 2880, 32, 4), "gpt-oss"),
    "Mixtral-8x7B": ((4096, 14336, 8, 2), "plain"),
}
TOKENS_AN_EXPERT = 512, 1024, 2048
CASTS = "_line_magnitudes", "_finish_lines", "_cast"


def cases():
    for name, (sizes, variant) in MODELS.items():
        for each in TOKENS_AN_EXPERT:
            yield f"{name}, {each} tokens an expert", Case("moe", (each * sizes[2] // sizes[3], *sizes), variant)


def figures(step, device):
    found = kernels.by_name(step, device)
    products, casts = (sum(found[n].ms for n in names if n in found) for names in (["_grouped_product"], CASTS))
    return f"{timing.median_ms(step, device, 0.2).device:.2f} ms (products {products:.2f}, casts {casts:.2f})"


def main():
    device, workload = default_device(), WORKLOADS["moe"]
    for title, case in cases():
        inputs = workload.inputs(case, device)
        plain, fp8 = (stepper(partial(workload.ours(case), fp8=fp8), inputs) for fp8 in (False, True))
        print(f"{title}: bf16 {figures(plain, device)}, FP8 {figures(fp8, device)}", flush=True)


if __name__ == "__main__":
    main()
