"""`make sanitize` runs this: it launches every kernel at small odd shapes, and fails if one is left out."""

import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import specs
import torch
from harness import DEVICE, KERNELS, SMALL_TEAMS, SMALL_TILES, differentiate, laid_out, randn
from offline import Launch, every_op, kernels_of, with_every_option
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime import KernelInterface

import rooftile
from rooftile.runtime import cutile, devices


class WithoutMatmuls(TorchDispatchMode):
    """Zeros stand in for their results. They are not ours to check, and a filtered racecheck crashes in cuBLAS."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name not in ("mm", "addmm", "addmm_", "bmm", "_scaled_mm"):
            return op(*args, **kwargs)
        if name == "addmm_" or "out" in kwargs:
            return kwargs.get("out", args[0]).zero_()
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        return torch.zeros_like(op(*args, **kwargs), device=DEVICE)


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
    with patch.object(kind, name, noting(getattr(kind, name))), rooftile.use_backend(KERNELS), WithoutMatmuls():
        for steps, profile in (own_plans, own), (small_plans, replace(own, **SMALL_TILES | SMALL_TEAMS)):
            with patch.object(devices, "_resolve", lambda *_, profile=profile: profile):
                for step in steps():
                    step()
    torch.accelerator.synchronize()
    missing = kernels_of(KERNELS) - seen
    print(f"{len(seen)} {KERNELS} kernels ran.", *(f"{name} did not." for name in missing))
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main())
