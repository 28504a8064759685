"""Compile every Triton kernel for other cards at the sizes of real models, and check that it fits their shared memory.

It needs no GPU. A kernel that needs too much compiles all the same, and would fail only at its launch.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from harness import differentiate, randn
from offline import Driver, compiled, every_op, launches_of, with_every_option
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import rooftile
from rooftile.runtime.devices import fp8_formats
from rooftile.runtime.profiles import PROFILES


class Card(NamedTuple):
    target: GPUTarget
    profile: str
    #: The most shared memory that one program may have.
    shared_kib: int


CARDS = {
    "sm80": Card(GPUTarget("cuda", 80, 32), "sm80", 163),
    "sm86": Card(GPUTarget("cuda", 86, 32), "sm80", 99),
    "sm89": Card(GPUTarget("cuda", 89, 32), "sm89", 99),
    "sm90": Card(GPUTarget("cuda", 90, 32), "sm90", 227),
    "sm100": Card(GPUTarget("cuda", 100, 32), "sm100", 227),
    "sm120": Card(GPUTarget("cuda", 120, 32), "sm89", 99),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), "gfx942", 64),
}
# These are three hidden sizes, at which the kernels prefetch rows, and a vocabulary.
WIDTHS = 4096, 8192, 16384, 128256


def attention(channels, dtype):
    inputs = {name: randn(1, 2, 512, channels, dtype=dtype) for name in "qkv"}
    documents = torch.tensor([0, 100, 512], dtype=torch.int32)
    differentiate(partial(rooftile.attention, window=200), inputs)
    differentiate(partial(rooftile.attention, cu_seqlens=documents, softcap=30.0), inputs | {"sinks": randn(2)})
    if channels <= 256:
        differentiate(partial(rooftile.neighborhood_attention, kernel_size=129), inputs)


def adapter(rank, dtype):
    shapes = {"input": (512, 1024), "weight": (1024, 1024), "lora_a": (rank, 1024), "lora_b": (1024, rank)}
    inputs = {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}
    for dropout, adapters in product((0.0, 0.1), (dtype, torch.float32)):
        wide = {name: x.to(adapters) for name, x in inputs.items() if "lora" in name}
        differentiate(partial(rooftile.lora_linear, dropout=dropout), inputs | wide)


def experts(transposed, dtype):
    shapes = {"input": (2048, 512), "expert_weights": (2048, 2), "gate_up_weight": (2, 1024, 512)}
    shapes |= {"down_weight": (2, 512, 512)} | (
        {"gate_up_bias": (2, 1024), "down_bias": (2, 512)} if transposed else {}
    )
    inputs = {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}
    inputs |= {name: x.mT.contiguous().mT for name, x in inputs.items() if x.dim() == 3 and transposed}
    inputs["expert_ids"] = torch.arange(2).repeat(2048, 1)
    factors = randn(2, 16, 512, dtype=dtype).requires_grad_(), randn(2, 1024, 16, dtype=dtype).requires_grad_(), 1.0
    for lora in None, factors:
        differentiate(partial(rooftile.moe, interleaved=transposed, gate_up_lora=lora), inputs)
        if fp8_formats(inputs["input"].device):
            differentiate(partial(rooftile.moe, interleaved=transposed, gate_up_lora=lora, fp8=True), inputs)


def steps():
    sizes = {every_op: WIDTHS, with_every_option: WIDTHS[-1:], attention: (64, 128, 256, 512)}
    sizes |= {adapter: (16, 32), experts: (False, True)}
    for dtype in torch.bfloat16, torch.float32:
        yield from (partial(step, size, dtype) for step, listed in sizes.items() for size in listed)


def check(name):
    """Compile the kernels for the named card, and return whether all of them fit."""
    card, needs = CARDS[name], {}
    driver.set_active(Driver(card.target))
    for step in steps():
        for launch in launches_of(step, "triton", PROFILES[card.profile]):
            kernel = compiled(launch)
            needs[kernel.hash] = kernel.metadata.shared / 1024, launch.name, f"{step.func.__name__}{step.args}"
    excess = sorted(need for need in needs.values() if need[0] > card.shared_kib)
    most, kernel, _ = max(needs.values())
    lines = [f"{name}: {len(needs)} variants, of which {kernel} needs the most, {most:.0f} of {card.shared_kib} KiB"]
    print(*lines, *(f"  TOO MUCH: {kernel} needs {kib:.0f} KiB in {case}" for kib, kernel, case in excess), sep="\n")
    return not excess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", metavar="CARD", help=f"any of {', '.join(CARDS)} (default: all)")
    # A kernel remembers its target, so each card gets a new process.
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        return not all(list(pool.map(check, parser.parse_args().cards or CARDS)))


if __name__ == "__main__":
    sys.exit(main())
