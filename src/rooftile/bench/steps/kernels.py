"""Where a step's GPU time goes, by kind of kernel."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd.profiler import profile

from rooftile.bench.results import KernelTime
from rooftile.bench.timing import synchronize

KINDS = "matmul", "attention", "ours", "optimiser", "other"
# A kernel's kind is that of the first pattern found in its name.
_PATTERNS = (
    # Inductor names its loops after the ops around them, which may be matmuls or attention.
    ("other", r"^triton_(poi|red|per|for)"),
    # Unless Inductor is asked to autotune, its only template kernels are FlexAttention's.
    ("attention", r"^triton_tem|flash|fmha|sdpa|cudnn|attention"),
    ("matmul", r"nvjet|gemm|gemv|cutlass|cublas|splitk|^Cijk_"),
    ("optimiser", r"adam|multi_tensor_apply"),
)


def kind_of(name: str, patched: bool) -> str:
    """Our kernels' names begin with an underscore. So do Liger's, so such a name is ours only in a patched model."""
    if patched and re.match(r"_(?!adamw)[a-z]", name):
        return "ours"
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, name, re.IGNORECASE)), "other")


def by_name(step: Callable[[], object], device: torch.device) -> dict[str, KernelTime]:
    """Run one step, and return the time and the launches of each kernel. The CPU has no kernels."""
    if device.type == "cpu":
        return {}
    synchronize(device)
    with tracing(device) as trace:
        step()
        synchronize(device)
    return traced(trace)


def slowest(found: dict[str, KernelTime], count: int, steps: int = 1) -> list[str]:
    """Return a line for each of the slowest kernels, with its time and its launches in one of `steps` steps."""
    ranked = sorted(found.items(), key=lambda item: -item[1].ms)[:count]
    return [
        f"  {x.ms / steps:9.4f} ms {x.launches / steps:7.5g} x  {name.replace('at::native::', '')[:150]}"
        for name, x in ranked
    ]


def tracing(device: torch.device) -> profile:
    """Return a profiler that traces only the device, which keeps it quick."""
    return profile(use_device=device.type, use_cpu=False, use_kineto=True)


def traced(trace: profile) -> dict[str, KernelTime]:
    assert trace.kineto_results is not None
    durations = defaultdict(list)
    for event in trace.kineto_results.events():
        if event.device_type().name != "CPU" and not event.is_user_annotation():
            durations[event.name()].append(event.duration_ns())
    return {name: KernelTime(sum(found) / 1e6, len(found)) for name, found in durations.items()}


def by_kind(step: Callable[[], object], device: torch.device, patched: bool) -> dict[str, KernelTime]:
    return sorted_into_kinds(by_name(step, device), patched)


def sorted_into_kinds(named: dict[str, KernelTime], patched: bool) -> dict[str, KernelTime]:
    kinds: dict[str, list[KernelTime]] = {kind: [] for kind in KINDS}
    for name, spent in named.items():
        kinds[kind_of(name, patched)].append(spent)
    return {
        kind: KernelTime(sum(x.ms for x in found), sum(x.launches for x in found))
        for kind, found in kinds.items()
        if found
    }
