"""`make check-ascend`: lowers every kernel that the Ascend profile accepts through Huawei's compiler, at real widths.

The last step, `hivmc`, is not public. A kernel passes when the compiler has placed its buffers and asks for that step.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import ascendnpuir
import specs
import torch
import triton
from harness import differentiate
from offline import (
    FP8_KERNELS,
    NVIDIA_KERNELS,
    SM90_KERNELS,
    Driver,
    compiled,
    every_op,
    kernels_of,
    launches_of,
    with_every_option,
)
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from tuning import forced

import rooftile
from rooftile.runtime.profiles import PROFILES
from rooftile.runtime.tiling import Tile

TARGET = GPUTarget("npu", "Ascend910B4", 0)
COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
STEPS = "auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"
# These widths are a head's channels, three hidden sizes, an MLP's width and two vocabularies.
WIDTHS = 128, 896, 4096, 5120, 14336, 50257, 128256
# The profile has neither FP8 nor tensor descriptors, and declines the optimiser.
UNUSED = FP8_KERNELS | SM90_KERNELS | NVIDIA_KERNELS | {f"adamw._adamw{x}" for x in ("", "_squares", "_count")}


def front_end(source, target, options):
    """Stand in for `triton.compile`, and return only the kernel's Triton IR and its options."""
    backend = compiler.AscendBackend(target)
    parsed, context = backend.parse_options(options), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(parsed, backend.get_codegen_implementation(), backend.get_module_map(), context)
    return str(compiler.make_ttir(module, {}, parsed)), parsed


def sources(step, profile):
    """Return each distinct Triton IR that the step launches, with its launch and its options."""
    with patch.object(triton.compiler, "compile", front_end):
        pairs = [(one, compiled(one)) for one in launches_of(step, "triton", profile)]
    return {source: (one, options) for one, (source, options) in pairs}


def lower(source, options):
    """Lower one kernel through Huawei's compiler, and return what went wrong, if anything did."""
    try:
        linalg = compiler.ttir_to_linalg(source, vars(options), options, named_ops=True)
    except subprocess.CalledProcessError as error:
        return first_error(error.stderr.decode())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.mlir")
        path.write_text(compiler._parse_linalg_metadata(linalg, {})[0])
        flags = [f"--target={TARGET.arch}", *(f"--enable-{step}=true" for step in STEPS), "-o", f"{folder}/kernel"]
        run = subprocess.run([COMPILER, path, *flags], capture_output=True, text=True)
    output = run.stdout + run.stderr
    if overflow := re.search(r"\w+ overflow, requires \d+ bits while \d+ bits available", output):
        return overflow[0]
    return "" if run.returncode == 0 or "Cannot find hivmc" in output else first_error(output)


def first_error(output):
    return next((line[-200:] for line in output.splitlines() if "rror" in line), output[-200:] or "it crashed")


def faults(found):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lower, found, [options for _, options in found.values()])
    return [(one, fault) for (one, _), fault in zip(found.values(), results, strict=True) if fault]


def main():
    triton.runtime.driver.set_active(Driver(TARGET))
    profile, found = PROFILES["ascend-910b"], {}
    too_large, inputs = Tile(8192, 4), specs.distributions((4,), 128256, torch.float32)
    with forced(profile.name, TVD=too_large):
        caught = faults(sources(partial(differentiate, rooftile.tvd, inputs), replace(profile)))
    print(f"With a block of {too_large.block}:", *(f"{one.name}: {fault}" for one, fault in caught), sep="\n  ")

    for width in WIDTHS:
        for dtype in torch.bfloat16, torch.float32:
            for step in every_op, with_every_option:
                found |= sources(partial(step, width, dtype), profile)
    failed, names = faults(found), {one.name for one, _ in found.values()}
    for one, fault in failed:
        print(one.name, {name: x for name, x in one.named.items() if name.isupper()}, fault)
    # Huawei's Triton is too old to import these files, which only NVIDIA's profiles load.
    missing = kernels_of("triton", without=("gluon", "triton_held")) - names - UNUSED
    print(f"{len(found) - len(failed)} of {len(found)} variants of {len(names)} kernels lowered.", *missing)
    return bool(failed or missing) or not any("overflow" in fault for _, fault in caught)


if __name__ == "__main__":
    sys.exit(main())
