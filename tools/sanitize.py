"""`make sanitize` runs this: it launches every kernel at small odd shapes, and fails if one is left out."""

import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import specs
import torch
from harness import DEVICE, KERNELS, SMALL_TEAMS, SMALL_TILES, differentiate, laid_out, randn
from offline import Launch, every_op, kernels_of, with_every_option
from triton.runtime import KernelInterface

import rooftile
from rooftile.runtime import cutile, devices


def without_matmuls():
    """Zeros stand in for their results. They are not ours to check, and a filtered racecheck crashes in cuBLAS."""

    def zeros(a, b, *rest, out=None, **_):
        dtype = next((x for x in rest if isinstance(x, torch.dtype)), a.dtype)
        return a.new_zeros(len(a), b.shape[1], dtype=dtype) if out is None else out.zero_()

    library, key = torch.library.Library("aten", "IMPL"), DEVICE.type.upper()
    for name in "mm", "mm.out", "mm.dtype_out", "addmm.out", "addmm.dtype_out", "_scaled_mm":
        library.impl(name, zeros, key)
    library.impl("addmm_", lambda out, *_, **__: out, key)
    return library


def own_plans():
    yield from (partial(every_op, *case) for case in ((320, torch.bfloat16), (4099, torch.float32)))
    yield partial(with_every_option, 333, torch.bfloat16)
    # The head's own matmul, with a label so unlikely that it runs twice.
    inputs = specs.head((150,), 1001, torch.bfloat16, hidden=72)
    yield partial(differentiate, partial(rooftile.linear_cross_entropy, logit_scale=50), inputs)
    yield partial(rooftile.quantize_fp8, randn(131, 77), transpose=True)


def small_plans():
    """Rows are many tiles wide, and lines are split or shared."""
    yield partial(every_op, 777, torch.bfloat16)
    for op in specs.SPECS.values():
        yield partial(differentiate, op.function, laid_out(op.inputs((2, 3), 777, torch.bfloat16), "sliced"))
    for shape in (3, 3001), (9, 777), (1, 401, 7), (5, 37, 72):
        yield partial(differentiate, partial(rooftile.softmax, dim=1), {"input": randn(*shape)})


def main():
    seen, own = set(), devices.profile_for(DEVICE)

    def noting(launcher):
        return lambda kernel, *args: seen.add(Launch(kernel, 0, (), {}).name) or launcher(kernel, *args)

    kind, name = (cutile.Kernel, "launcher") if KERNELS == "cutile" else (KernelInterface, "__getitem__")
    with patch.object(kind, name, noting(getattr(kind, name))), rooftile.use_backend(KERNELS):
        for steps, profile in (own_plans, own), (small_plans, replace(own, **SMALL_TILES | SMALL_TEAMS)):
            with patch.object(devices, "_resolve", lambda *_, profile=profile: profile):
                for step in steps():
                    step()
    torch.accelerator.synchronize()
    missing = kernels_of(KERNELS) - seen
    print(f"{len(seen)} {KERNELS} kernels ran.", *(f"{name} did not." for name in missing))
    return bool(missing)


if __name__ == "__main__":
    stand_ins = without_matmuls()
    sys.exit(main())
