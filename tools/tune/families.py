"""Each family's shapes, kernels and candidate tiles. On the CPU the shapes are tiny, and the times mean nothing."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

import rooftile
from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.unchecked import stepper
from rooftile.bench.workload import Case
from rooftile.ops.attention.plans import BOTH_GRADIENTS
from rooftile.ops.fp8 import gated
from rooftile.ops.fp8.scaling import scaling
from rooftile.ops.lora import operators as adapters
from rooftile.ops.lora.launches import Adapters, Sums


class Search(NamedTuple):
    """The candidates for one field of a family's tiles. They are ranked by the time of one kernel in some steps."""

    title: str
    #: Any op of the family.
    op: str
    kernel: str
    candidates: list[str]
    steps: list[Callable[[], object]]
    #: Each slice picks some of a step's launches of the kernel, which are timed together.
    parts: tuple[slice, ...] = (slice(None),)
    #: The bytes that each part moves, if its floor is the time for those.
    traffic: int = 0


def _setting(field, tiles):
    return [f"{field}={tile}" for tile in tiles]


def _step(case, device):
    return stepper(OP_WORKLOADS[case.op].ours(case), OP_WORKLOADS[case.op].inputs(case, device), warm=False)


def attention(device):
    """Attention's three kernels, on the benchmark's cases that are not plain, and on plain heads of 256 channels."""
    cases = [case for case in OP_WORKLOADS["attention"].cases if case[1] != "plain"]
    for (*sizes, channels), variant in [*cases, ((2, 4, 1, 8192, 256), "plain")]:
        case = Case("attention", (*((1, 1, 1, 24) if device.type == "cpu" else sizes), channels), variant)
        steps, key_sums = [_step(case, device)], 2 if channels <= BOTH_GRADIENTS else 1
        for field, sums, scores in ("attend", 1, 1), ("query_gradient", 1, 2), ("key_gradients", key_sums, 2):
            tiles = _setting(field, _score_tiles(sums, scores, channels))
            yield Search(f"{case.title}: {field}", "attention", f"_{field}", tiles, steps)


def _score_tiles(sums, scores, channels):
    """Yield the tiles that may fit the registers and shared memory, given a kernel's accumulators and score tiles."""
    for (rows, warps), cols, stages in product([(64, 4), (128, 4), (128, 8)], [32, 64, 128], [2, 3]):
        registers = rows * (sums * channels + scores * cols) // (32 * warps)
        if 64 <= registers <= 200 and 2 * channels * (scores * rows + 2 * stages * cols) <= 227 * 1024:
            yield rows, cols, warps, stages


def fp8(device):
    """The passes that write an MLP's gated activation, and its gradients, in FP8."""
    recipe = scaling(rooftile.Fp8Recipe(), "triton", device)
    gating = gated.GatedCast(False, recipe.cast, recipe.gradient_cast)
    gate, up, grad = torch.randn(3, *(32, 64) if device.type == "cpu" else (16384, 8192), device=device).bfloat16()
    forward = partial(gated.quantize_gated, "triton", gate, up, gating)
    needs = [False, *[True] * 5]
    backward = partial(gated.quantize_gated_backward, "triton", gate, up, grad, forward().amax, gating, needs)
    blocks = [(2048, 4), (4096, 8), (4096, 16), (8192, 16)]
    whole = [(block, warps, block, waves * 64 // warps) for block, warps in blocks for waves in (1, 4)]
    plain = [(*block, widest) for block in [(2048, 4), (4096, 8), (4096, 4)] for widest in (128, 512)]
    blocks = [(2048, 4), (4096, 4), (4096, 8), (8192, 8), (8192, 16), (16384, 16)]
    both = [(*block, widest) for block in blocks for widest in (64, 128)]
    for title, kernel, tiles, step, bytes_an_element in (
        ("forward: amax", "_gated_magnitudes", _setting("gated_whole", whole), forward, 4),
        ("backward: amax", "_gated_magnitudes", _setting("gated_whole", whole), backward, 6),
        ("forward: cast", "_gated_cast", _setting("gated", plain), forward, 5),
        ("backward: cast", "_gated_cast", _setting("gated_backward", both), backward, 11),
    ):
        yield Search(title, "quantize_fp8", kernel, tiles, [step], traffic=bytes_an_element * gate.numel())


def lora(device):
    """The adapters' kernels over one layer of Qwen3-8B, at 4,096 tokens and rank 16."""
    random, shrink, rank = partial(torch.randn, device=device), 256 if device.type == "cpu" else 1, 16
    steps = {"forward": [], "backward": [], "gradients": []}
    # Each group is the width of an input, and then those of the projections that share it.
    for widths in (4096, 4096, 1024, 1024), (4096, 4096), (4096, 12288, 12288), (12288, 4096):
        x, *ys = (random(4096 // shrink, width // shrink).bfloat16() for width in widths)
        a, b = [random(rank, x.shape[1]) for _ in ys], [random(y.shape[1], rank) for y in ys]
        group, reduced = Adapters(a, b, [None] * len(ys), [1e-4] * len(ys)), random(len(ys), len(x), rank).bfloat16()
        steps["forward"].append(partial(adapters.added_to, "triton", x, ys, group, x.dtype))
        steps["backward"].append(partial(adapters.backward_added_to, "triton", reduced, ys, x, group))
        sums, needs = Sums(x, reduced, reduced), [True] * 2 * len(ys)
        steps["gradients"].append(partial(adapters.gradients, "triton", sums, ys, group, needs))
    # With no `reduce`, one launch does both phases.
    reduce = [None, (128, 64, 4, 4, 2), (128, 64, 4, 4, 1), (128, 128, 8, 4, 1), (128, 64, 8, 5, 2)]
    reduce += [(64, 128, 4, 4, 2), (64, 128, 4, 3, 4), (64, 64, 4, 6, 3), (64, 256, 4, 3, 2)]
    expand = [(64, 128, 4, 3, 4), (64, 128, 4, 3, 2), (64, 128, 4, 1, 8), (64, 64, 4, 3, 6), (64, 64, 4, 4, 4)]
    expand += [(128, 64, 8, 3, 2), (128, 64, 4, 3, 4), (128, 128, 8, 3, 2), (32, 128, 4, 3, 8), (64, 64, 4, 1, 8)]
    expand += [(64, 128, 8, 3, 3)]
    for kind, (field, tiles) in product(["forward", "backward"], [("reduce", reduce), ("expand", expand)]):
        yield Search(f"{kind}: {field}", "lora_linear", "_lora_update", _setting(field, tiles), steps[kind])
    tiles = [(64, 64, 4, 6), (128, 64, 4, 4), (128, 32, 4, 6), (256, 32, 4, 4), (256, 64, 4, 3), (128, 128, 4, 3)]
    yield Search("gradients", "lora_linear", "_lora_gradients", _setting("gradients", tiles), steps["gradients"])


def moe(device):
    """Each matmul of a layer of experts, for Qwen3-30B-A3B and then for GPT-OSS-20B."""
    shapes = {"plain": (8192, 2048, 768, 128, 8), "gpt-oss": (4096, 2880, 2880, 32, 4)}
    steps = [_step(Case("moe", (4, 128, 128, 2, 2) if device.type == "cpu" else shapes[x], x), device) for x in shapes]
    tiles = [(128, 256, 64, 8, 4, 1), (128, 256, 64, 8, 3, 1), (256, 128, 64, 8, 4, 1), (128, 128, 64, 8, 3, 2, 128)]
    tiles += [(128, 128, 64, 4, 3, 2), (128, 128, 32, 4, 5, 2), (64, 256, 32, 4, 5, 2), (64, 128, 64, 4, 3, 3, 168)]
    # With a `per_core` of 0 each tile gets a program, where otherwise only as many run as fit the cores.
    tiles += [(*tile[:5], 0, *tile[6:]) for tile in tiles]
    # A step's first product has the activation. The second projection follows, and then backward's products.
    for field, kernel, parts in (
        ("activate", "_grouped_product", (slice(1),)),
        ("multiply", "_grouped_product", (slice(1, 2), slice(2, 3), slice(3, None))),
        ("outer_products", "_grouped_outer_products", (slice(1), slice(1, None))),
    ):
        yield Search(field, "moe", kernel, _setting(field, tiles), steps, parts)


FAMILIES = {family.__name__: family for family in (attention, fp8, lora, moe)}
