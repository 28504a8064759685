"""Finds the launches that the ops make, and compiles their Triton kernels, with no device.

`python offline.py PROFILE` compiles every kernel for that profile's target, and prints their names.
"""

import importlib
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import specs
import torch
from harness import DEVICE, differentiate, randn
from specs import SPECS
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface, driver
from tuning import ALL_IN_GLUON, forced

import rooftile
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.matmul import dense
from rooftile.ops.attention.launches import Scoring
from rooftile.ops.decoding.op import decode
from rooftile.ops.fp8.scaling import scaling
from rooftile.ops.head import projection
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora.adapter import Adapter
from rooftile.ops.lora.four_bits import dequantize_four_bits
from rooftile.ops.moe import mxfp4
from rooftile.ops.rope.launches import HeadNorm, NormedHeads
from rooftile.ops.rope.normed import normed_rope
from rooftile.runtime import backends, cutile, devices, profiles

TARGETS = {f"sm{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)}
TARGETS |= {arch: GPUTarget("hip", arch, 64) for arch in ("gfx942", "gfx950")}
# Kernels that only some profiles launch: those with FP8, sm90, and NVIDIA's.
FP8_KERNELS = {
    f"fp8.{name}" for name in ("_cast", "_gated_cast", "_gated_magnitudes", "_line_magnitudes", "_finish_lines")
}
FP8_KERNELS |= {"cross_entropy._cast_gradient"}
SM90_KERNELS = {f"cross_entropy.{name}" for name in ("_label_logits", "_exp_matmul", "_settle")}
SM90_KERNELS |= {"attention._add_parts", "softmax._held_rows", "cross_entropy._consume_held"}
SM90_KERNELS |= {f"lora.{name}" for name in ("_lora_operands", "_adapted_outputs", "_gated_outputs", "_input_gradient")}
SM90_KERNELS |= {"moe._sorted_products", "moe._sorted_outer_products", "cross_entropy._exp_products"}
NVIDIA_KERNELS = {"softmax._ragged_rows"}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple
    # Triton's keywords, or the plan of a cuTile launch.
    options: Any

    @property
    def name(self):
        return f"{self.kernel.fn.__module__.split('.')[2]}.{self.kernel.fn.__name__}"

    @property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.args, strict=True))


def unset_scaled_mm(a, b, *_, out_dtype, **__):
    return a.new_empty(len(a), b.shape[1], dtype=out_dtype)


def launches_of(step, language, profile):
    """List the launches that `step` makes. No kernel runs, so its results are whatever the allocator left."""
    seen = []

    def triton_launcher(kernel, grid):
        return lambda *args, **options: seen.append(Launch(kernel, *grid, args, options))

    def cutile_launcher(kernel, plan, device, args):
        seen.append(Launch(kernel, plan.programs, tuple(args), plan))

    with (
        patch.object(KernelInterface, "__getitem__", triton_launcher),
        patch.object(cutile.Kernel, "launch", cutile_launcher),
        patch.object(devices, "_resolve", lambda *_: profile),
        patch.dict(os.environ, ROOFTILE_PROFILE=profile.name),
        patch.multiple(backends, _chosen=language, is_interpreted=lambda name: True),
        # Neither the matmuls' results nor their speed on a CPU matter here.
        patch.multiple(dense, write=lambda *_: None, add=lambda *_: None),
        patch.object(torch, "_scaled_mm", unset_scaled_mm),
    ):
        step()
    return seen


def every_op(width, dtype=torch.bfloat16, rows=(3, 5)):
    for name, op in SPECS.items():
        if rooftile.backend_for(op.dispatched_as, DEVICE) == "torch":
            continue
        # No attention head is as wide as a vocabulary.
        differentiate(op.function, op.inputs(rows, min(width, 512) if name == "rope" else width, dtype))
    heads = SPECS["rope"].inputs(rows, min(width, 512) // 2 * 2, dtype)
    weights = [randn(heads["q"].shape[3], dtype=dtype).requires_grad_() for _ in "qk"]
    tables = heads["cos"], heads["sin"]
    rotated, _ = normed_rope(NormedHeads(heads["q"], heads["k"], *weights), *tables, HeadNorm(1e-6, 0.0, "llama"))
    rotated.sum().backward()
    differentiate(partial(rooftile.divergence, beta=0.5), specs.two_logits(rows, width, dtype))
    differentiate(partial(rooftile.cross_entropy, consume_input=True), specs.logits(rows, width, dtype))
    if rooftile.backend_for("lora_linear", DEVICE) != "torch":
        dequantize_four_bits("triton", *specs.four_bits(3, width, 64, dtype, outer=256))
        mxfp4.stack_of(*specs.mxfp4(2, 3, width), dtype).dequantize()
    qkv, cache, places = specs.cached([37, 5], 3, 2, (4, 2), [2 + width % 50] * 2, dtype)
    decode(qkv, cache, randn(4), places, 9, Scoring(0.3, 5.0))
    for form in {"rounding": "nearest"}, {"rounding": "stochastic"}, {"moment_bits": 8}:
        (weight := randn(3, width, dtype=dtype).requires_grad_()).grad = randn(3, width, dtype=dtype)
        rooftile.optim.AdamW([weight], max_grad_norm=1.0, **form).step()
    x = randn(*rows, width, dtype=dtype)
    differentiate(rooftile.softmax, {"input": randn(*rows, min(width, 512) | 1, dtype=dtype)})
    differentiate(rooftile.softmax, {"input": randn(*rows, width + 8, dtype=dtype)[..., :width]})
    for strategy in "two_stage", "atomic":
        rooftile.amax(x, strategy=strategy)
    if devices.fp8_formats(DEVICE):
        inputs = {"input": x, "weight": randn(16, width, dtype=dtype)}
        for recipe in "tensor", "row":
            differentiate(partial(rooftile.fp8_linear, recipe=recipe), inputs)
        head = {"input": x, "linear_weight": randn(48, width, dtype=dtype), "target": specs.labels(rows, 48)}
        differentiate(partial(rooftile.linear_cross_entropy, recipe="tensor"), head)
        if rooftile.backend_for("moe", DEVICE) != "torch":
            differentiate(partial(rooftile.moe, fp8=True), SPECS["moe"].inputs(rows, width, dtype))
        weights = [randn(*shape, dtype=dtype).requires_grad_() for shape in ((48, width), (48, width), (width, 48))]
        recipe = scaling(rooftile.Fp8Recipe(), rooftile.backend_for("fp8_linear", DEVICE), DEVICE)
        mlp = Mlp(tuple(Projection(weight, recipe=recipe) for weight in weights), "swiglu")
        differentiate(partial(lambda mlp, input: run_mlp(mlp, input), mlp), {"input": x})


def with_every_option(width, dtype):
    options = {"label_smoothing": 0.1, "softcap": 30.0, "logit_scale": 0.5, "z_loss": 1e-4, "return_stats": True}
    for consume in False, True:
        loss = partial(rooftile.cross_entropy, weight=randn(width), consume_input=consume, **options)
        differentiate(loss, specs.logits((4,), width, dtype))
    for beta in 0.3, 0.8:
        capped = {"student_softcap": 30.0, "teacher_softcap": 30.0, "labels": specs.labels((4,), width)}
        differentiate(partial(rooftile.divergence, beta=beta, **capped), specs.two_logits((4,), width, dtype))
    for loss_type in "dapo", "cispo", "vespo":
        inputs = specs.completions(specs.logits, (2, 3), 128, dtype) | {"vllm_is_ratio": randn(2, 3)}
        differentiate(partial(rooftile.grpo_loss, loss_type=loss_type, beta=0.1), inputs)


def long_rows(rows, width):
    differentiate(rooftile.softmax, {"input": randn(rows, width, dtype=torch.bfloat16)})
    differentiate(partial(rooftile.cross_entropy, consume_input=True), specs.logits((rows,), width, torch.bfloat16))


def long_ragged_channels():
    """Run a group norm whose tile is one channel of an odd length, a shape at which Triton 3.9's compiler is frail."""
    differentiate(partial(rooftile.group_norm, num_groups=2), {"input": randn(1, 2, 4900)})


def large_matmuls():
    """Run what the matmuls in Gluon serve. They take such small sizes only under `ALL_IN_GLUON`."""
    leaf = partial(torch.empty, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)

    def layer(outputs, inputs, rank=8):
        return Projection(
            leaf(outputs, inputs), None, Adapter(leaf(rank, inputs), leaf(outputs, rank)) if rank else None
        )

    x = {"input": randn(3, 67, 136, dtype=torch.bfloat16)}
    differentiate(partial(project, layers=[layer(264, 136), layer(72, 136), layer(8, 136, 0)]), x)
    for op, rank in ("swiglu", 0), ("geglu", 8):
        mlp = Mlp((layer(328, 136, rank), layer(328, 136, rank), layer(136, 328, rank)), op)
        differentiate(partial(lambda mlp, input: run_mlp(mlp, input), mlp), x)
    experts = specs.routed((201,), 192, torch.bfloat16, experts=3, chosen=2, inner=128)
    differentiate(rooftile.moe, experts | {"down_bias": randn(3, 192, dtype=torch.bfloat16)})


def large_head():
    """Run the head's own matmul, with labels so unlikely that its kernel has to run twice."""
    with patch.object(projection, "SMALL_WORK", 0):
        inputs = specs.head((150,), 1001, torch.bfloat16, hidden=72)
        differentiate(partial(rooftile.linear_cross_entropy, logit_scale=50), inputs)


def gluon_samples():
    """Collect the launches of the matmuls in Gluon, and of the kernel that a Triton of unknown Gluon runs instead."""
    with forced("sm90", **ALL_IN_GLUON) as profile:
        found = launches_of(large_matmuls, "triton", profile)
        found += launches_of(large_head, "triton", profile)
    found += launches_of(large_head, "triton", replace(profile, gluon=False))
    return [one for one in found if one.name in SM90_KERNELS]


def samples(language, profile):
    """Collect a launch of each kernel in each direction and phase, on aligned rows and on ragged ones."""
    found = {}
    for width, dtype in (320, torch.bfloat16), (4099, torch.float32):
        for one in launches_of(partial(every_op, width, dtype), language, profile):
            if width == 320 or not one.name.startswith(("attention", "neighborhood")):
                named = one.named
                kind = named.get("grad", named.get("g_q")) is None, named.get("PHASE"), named.get("WIDE_SUMS")
                kind += named.get("forest") is None, named.get("LOW_FIRST")
                kind += named.get("AT_RANDOM"), named.get("SCALED")
                found.setdefault((one.name, width, *kind), one)
    held = launches_of(partial(long_rows, 70, 33001), language, replace(profile, cores=132)) if profile.teams else []
    held = [one for one in held if "QUEUED" in one.named]
    if language != "triton":
        return [*found.values(), *held]
    ragged = launches_of(long_ragged_channels, language, profile)
    return [*found.values(), *held, *ragged, *(gluon_samples() if profile.gluon else ())]


def kernels_of(language, without=()):
    """Return the names of all kernels but those in some files. Unlike a device function, each is named by a launch."""
    names, stems = set(), [f"{language}*", *["gluon"] * (language == "triton")]
    for path in (x for stem in stems for x in Path(rooftile.__file__).parent.glob(f"ops/*/{stem}.py")):
        if path.stem in without:
            continue
        module = importlib.import_module(f"rooftile.ops.{path.parent.name}.{path.stem}")
        launched = "".join(host.read_text() for host in path.parent.glob("*.py")).replace("kernels()", "kernels")
        kernels = [x for x in vars(module).values() if hasattr(x, "arg_names")]
        names |= {Launch(x, 0, (), {}).name for x in kernels if f"kernels.{x.fn.__name__}," in launched}
    return names


class Driver:
    """As much of a driver as Triton asks for when it only compiles."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = self.get_current_stream = lambda *_: 0


def compiled(one):
    """Compile a launch's kernel, which also makes Triton check its options."""
    return one.kernel.warmup(*one.args, grid=(one.programs,), **one.options)


def compile_in_place_of_launching(target):
    """Make every later launch in this process compile its kernel for this target, from CPU tensors, and not run it."""
    driver.set_active(Driver(TARGETS[target]))
    os.environ.setdefault("ROOFTILE_PROFILE", target)
    backends.is_interpreted = lambda name: name == "triton"
    KernelInterface.__getitem__ = lambda kernel, grid: partial(_compile_only, kernel, grid)


def _compile_only(kernel, grid, *args, **options):
    """Compile the kernel, unless its tile is one of the huge ones for the interpreter, which would take minutes."""
    if dict(zip(kernel.arg_names, args, strict=True)).get("BLOCK", 0) <= 2**15:
        kernel.warmup(*args, grid=grid, **options)


if __name__ == "__main__":
    launches = samples("triton", profiles.PROFILES[sys.argv[1]])
    driver.set_active(Driver(TARGETS[sys.argv[1]]))
    for one in launches:
        kernel = compiled(one)
        assert kernel.kernel.startswith(b"\x7fELF")
        if one.kernel.fn.__module__.endswith("gluon"):
            # ptxas silently waits for each product, at half the speed, if it cannot prove that to be unnecessary.
            assert kernel.metadata.shared <= 227 * 1024 and "DEPBAR.LE gsb0, 0x1" in kernel.asm["sass"], one.name
        print(one.name)
