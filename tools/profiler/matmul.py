"""Check the Gluon matmul, and time it beside cuBLAS at the jobs' shapes, in all three layouts.

The two take turns in long runs with no pause, so that both are timed at the card's power limit. The status is 1 if a
result is wrong, or if ours takes over 2% longer in all. It needs a Hopper GPU, except with --compile-only.
"""

import itertools
import re
import statistics
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import rooftile
from profiler import gluon_matmul
from profiler.gluon_matmul import PLAIN, SWIGLU
from rooftile.runtime.devices import default_device

#: Tokens, inputs and outputs of the linear layers in the jobs `dense`, `dense-8b` and `lora`.
SHAPES = [
    *((16384, *sizes) for sizes in [(2048, 2048), (2048, 16384), (8192, 2048)]),
    *((8192, *sizes) for sizes in [(4096, 4096), (4096, 24576), (12288, 4096)]),
    *((4096, *sizes) for sizes in [(4096, 1024), (4096, 12288)]),
]
#: This shape is only checked. No tile divides it, and each program gets several tiles.
RAGGED = 5000, 1096, 2064
ALLOWED, IN_A_GRAPH, RANK = 1.02, 10, 16


class Product(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    epilogue: gluon_matmul.Epilogue = PLAIN
    adapter: tuple | None = None


def products(tokens, inputs, outputs, device):
    """Return a linear layer's three matmuls, its forward with SwiGLU, and the two that an adapter adds to."""
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    x, weight, grad = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    weight *= inputs**-0.5
    reduced, lora_a, lora_b = (
        x.new_empty(shape).normal_() for shape in [(tokens, RANK), (RANK, inputs), (outputs, RANK)]
    )
    return {
        "forward": Product(x, weight.T),
        "input's gradient": Product(grad, weight),
        "weight's gradient": Product(grad.T, x),
        "forward with SwiGLU": Product(x, weight.T, SWIGLU),
        "forward with LoRA": Product(x, weight.T, adapter=(reduced / RANK, lora_b.T)),
        "gradient with LoRA": Product(grad, weight, adapter=(reduced / RANK, lora_a)),
    }


def poisoned_output(a, b, epilogue=PLAIN):
    return a.new_full((len(a), b.shape[1] // epilogue.narrowing), torch.nan)


def is_right(out, a, b, epilogue, adapter):
    """Whether the worst row of `out` is at most twice as far from fp64 as PyTorch's worst row."""

    def formula(dtype):
        product = a.to(dtype) @ b.to(dtype) + (adapter[0].to(dtype) @ adapter[1].to(dtype) if adapter else 0)
        return F.silu(product[:, ::2]) * product[:, 1::2] if epilogue is SWIGLU else product

    exact = formula(torch.float64)
    ours, theirs = (((x - exact).norm(dim=1) / exact.norm(dim=1)).max() for x in (out, formula(a.dtype)))
    return bool(ours <= 2 * theirs)


def unfused(product, a, b, epilogue, adapter):
    torch.mm(a, b, out=product)
    if adapter:
        product.addmm_(*adapter)
    return rooftile.swiglu(*product.chunk(2, 1)) if epilogue is SWIGLU else product


def replayed(run):
    """Capture several runs in a CUDA graph, since launching ours from Python takes as long as a small matmul."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(IN_A_GRAPH):
            run()
    return graph.replay


def sustained_ms(runs, seconds, turns=4):
    """Return each run's median time over its turns, of which the first only warms the card up."""
    times, repeats, runs = [[] for _ in runs], 1, list(map(replayed, runs))
    for _, (run, own) in itertools.product(range(turns), zip(runs, times, strict=True)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        own.append(start.elapsed_time(end) / repeats / IN_A_GRAPH)
        repeats = max(1, int(1e3 * seconds / turns / own[-1] / IN_A_GRAPH))
    return [statistics.median(own[1:]) for own in times]


def compile_only(options):
    """Compile each form for Hopper, and print what would make it slow or keep it from starting."""
    import offline

    offline.driver.set_active(offline.Driver(offline.TARGETS["sm90"]))
    for name, (a, b, epilogue, adapter) in products(256, 128, 512, "cpu").items():
        kernel, grid, args, keywords = gluon_matmul.launch_of(
            poisoned_output(a, b, epilogue), a, b, 132, epilogue, adapter, **options
        )
        compiled = kernel.warmup(*args, grid=grid, **keywords)
        sass = compiled.asm["sass"]
        spills, overlaps = len(re.findall(r"\bSTL\b", sass)), "DEPBAR.LE gsb0, 0x1" in sass
        print(f"{name}: {compiled.metadata.shared} shared bytes, {spills} spills, products overlap: {overlaps}")


def configure(parser):
    add = parser.add_argument
    add("--seconds", type=float, default=0.8, help="for each timing; default: %(default)s")
    add("--stages", type=int, default=4, help="of the ring of operands; default: %(default)s")
    add("--group", type=int, default=8, help="rows of tiles that are worked on together; default: %(default)s")
    add("--compile-only", action="store_true", help="compile for Hopper, with no GPU")


def run(args):
    options, device = {"stages": args.stages, "group": args.group}, default_device()
    if args.compile_only:
        return compile_only(options)
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return "this needs a Hopper GPU, or --compile-only"
    ratios = []
    for shape in RAGGED, *SHAPES:
        for name, (a, b, epilogue, adapter) in products(*shape, device).items():
            out, label = poisoned_output(a, b, epilogue), f"{' x '.join(map(str, shape)):22}{name:22}"
            (ours := partial(gluon_matmul.write, out, a, b, epilogue=epilogue, adapter=adapter, **options))()
            if not is_right(out, a, b, epilogue, adapter):
                return f"{label}is wrong"
            if shape is not RAGGED:
                theirs = partial(unfused, poisoned_output(a, b), a, b, epilogue, adapter)
                their_ms, our_ms = sustained_ms([theirs, ours], args.seconds)
                ratios += [our_ms / their_ms] * (epilogue is PLAIN and not adapter)
                print(f"{label}{our_ms:7.3f} ms, cuBLAS {their_ms:7.3f}: {our_ms / their_ms:.3f}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"With no epilogue, ours takes {mean:.3f} of cuBLAS's time, and {max(ratios):.3f} at worst")
    return int(mean > ALLOWED)
