"""`make sanitize` runs this: it launches every kernel at small odd shapes, and fails if one is left out."""

import sys
from functools import partial
from unittest.mock import patch

import specs
import torch
from harness import DEVICE, KERNELS, differentiate, laid_out, randn
from offline import Launch, every_op, kernels_of, large_head, large_matmuls, long_rows, with_every_option
from tuning import ALL_IN_GLUON, SMALL_HELD, SMALL_TEAMS, SMALL_TILES, forced

import rooftile
from rooftile.ops.head import projection
from rooftile.runtime import devices
from rooftile.runtime.launch import Launcher


def without_matmuls():
    """Replace the matmuls' results with zeros. They are not ours to check, and racecheck crashes in cuBLAS."""

    def zeros(a, b, *rest, out=None, **_):
        dtype = next((x for x in rest if isinstance(x, torch.dtype)), a.dtype)
        return a.new_zeros(len(a), b.shape[1], dtype=dtype) if out is None else out.zero_()

    library, key = torch.library.Library("aten", "IMPL"), DEVICE.type.upper()
    for name in "mm", "mm.out", "mm.dtype_out", "addmm.out", "addmm.dtype_out", "_scaled_mm":
        library.impl(name, zeros, key)
    library.impl("addmm", lambda _, a, b, **__: zeros(a, b), key)
    library.impl("addmm_", lambda out, *_, **__: out, key)
    return library


def own_plans():
    yield from (partial(every_op, *case) for case in ((320, torch.bfloat16), (4099, torch.float32)))
    yield partial(with_every_option, 333, torch.bfloat16)
    yield large_head
    yield partial(rooftile.quantize_fp8, randn(131, 77), transpose=True)


def small_plans():
    """Use tiles so small that a row is many tiles wide, and is split or shared among programs."""
    yield partial(every_op, 777, torch.bfloat16)
    for op in specs.SPECS.values():
        yield partial(differentiate, op.function, laid_out(op.inputs((2, 3), 777, torch.bfloat16), "sliced"))
    for shape in (3, 3001), (9, 777), (1, 401, 7), (5, 37, 72):
        yield partial(differentiate, partial(rooftile.softmax, dim=1), {"input": randn(*shape)})


def main():
    seen, launch = set(), Launcher.launch

    def noting(launcher, kernel, *args, **constants):
        seen.add(Launch(kernel, 0, (), {}).name)
        launch(launcher, kernel, *args, **constants)

    projection.SMALL_WORK = 0
    with patch.object(Launcher, "launch", noting), rooftile.use_backend(KERNELS):
        for step in own_plans():
            step()
        with forced(devices.profile_for(DEVICE).name, **SMALL_TILES | SMALL_TEAMS):
            for step in small_plans():
                step()
        with forced(devices.profile_for(DEVICE).name, **SMALL_TILES | SMALL_HELD):
            long_rows(9, 777)
        with forced(devices.profile_for(DEVICE).name, **ALL_IN_GLUON):
            large_matmuls()
        with forced(devices.profile_for(DEVICE).name, gluon=False):
            large_head()
    torch.accelerator.synchronize()
    missing = kernels_of(KERNELS) - seen
    print(f"{len(seen)} {KERNELS} kernels ran.", *(f"{name} did not." for name in missing))
    return bool(missing)


if __name__ == "__main__":
    stand_ins = without_matmuls()
    sys.exit(main())
