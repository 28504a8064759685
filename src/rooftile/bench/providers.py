"""The table of all workloads, and the providers that can run each one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.steps import workload as steps
from rooftile.bench.workload import Case, Function, Unavailable, Workload
from rooftile.ops import dispatch
from rooftile.runtime import backends

WORKLOADS: dict[str, Workload] = {**OP_WORKLOADS, **steps.WORKLOADS}


def providers(op: str, device: torch.device) -> dict[str, Callable[[Case], Function]]:
    """Return each provider's builder by name. A builder returns a case's function, or raises `Unavailable`."""
    workload = WORKLOADS[op]
    found: dict[str, Callable[[Case], Function]] = {}
    for backend in "triton", "cutile", "torch":
        found[f"rooftile-{backend}"] = partial(_ours, backend, {}, device)
        if backend != "torch":
            found |= {f"rooftile-{backend}-{m}": partial(_ours, backend, o, device) for m, o in workload.modes.items()}
    found["torch-eager"] = workload.eager
    found["torch-compile"] = workload.compiled or _compiled
    return found | {name: partial(_peer, name, build, device) for name, build in workload.peers.items()}


def _ours(backend: str, options: dict[str, Any], device: torch.device, case: Case) -> Function:
    try:
        backends.set_backend(backend)
    except RuntimeError as error:
        raise Unavailable(str(error).split(":")[0]) from error
    chosen, reason = dispatch.explain(case.op if case.op in dispatch.OPS else "rms_norm", device, case.torch_dtype)
    if chosen != backend:
        raise Unavailable(reason)
    return partial(WORKLOADS[case.op].ours(case), **options)


def _compiled(case: Case) -> Function:
    torch.compiler.reset()
    return torch.compile(WORKLOADS[case.op].eager(case), dynamic=False)


def _peer(name: str, build: Callable[[Case], Function], device: torch.device, case: Case) -> Function:
    function = build(case)
    if device.type == "cpu" and not name.startswith(("torch", "trl")):
        raise Unavailable("it needs a GPU")
    return function
