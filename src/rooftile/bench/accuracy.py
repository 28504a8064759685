"""Check one small case against its fp64 reference. The reference runs on the CPU, since some devices have no fp64."""

from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rooftile.bench.ops import OP_WORKLOADS
from rooftile.bench.results import Measurement
from rooftile.bench.workload import Case, Function, Inputs, Unavailable, first_line
from rooftile.ops import dispatch
from rooftile.ops.head import projection

OPS = [op for op in OP_WORKLOADS if op in dispatch.OPS]
_FP32 = 1e-5


def check(case: Case, provider: str, device: torch.device) -> Measurement:
    """Check our op on one case. In 16 bits, its error may be twice that of PyTorch's own ops."""
    workload = OP_WORKLOADS[case.op]
    try:
        ours = workload.ours(case)
        torch.manual_seed(0)
        inputs = workload.inputs(case, torch.device("cpu"))
        reference = workload.reference(case, inputs)
        exact = _results(reference, {k: x.double() if x.is_floating_point() else x for k, x in inputs.items()}, case)
        # A small head is made to run the kernels of a large one, or nothing would check those kernels.
        with patch.object(projection, "SMALL_WORK", 0):
            found = _results(ours, {name: x.to(device) for name, x in inputs.items()}, case)
        pytorch_errors = _errors(_results(reference, inputs, case), exact)
        bounds = [workload.tolerances.get(case.variant, max(_FP32, 2 * error)) for error in pytorch_errors]
    except Unavailable as error:
        return Measurement(case, provider, "unavailable", first_line(error))
    except Exception as error:
        return Measurement(case, provider, "failed", f"{type(error).__name__}: {first_line(error)}")
    errors = _errors(found, exact)
    for number, (gap, bound) in enumerate(zip(errors, bounds, strict=True)):
        if not gap <= bound:
            return Measurement(case, provider, "wrong", f"result {number} is off by {gap:.1e}, allowed {bound:.1e}")
    return Measurement(case, provider, "ok", "", max(errors))


def _results(function: Function, inputs: Inputs, case: Case) -> list[Tensor]:
    """Return the outputs and the gradients. The upstream's mean is not 0, or a scalar's gradient would cancel."""
    inputs = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    results, generator = tree_leaves(function(**inputs)), torch.Generator().manual_seed(0)
    if sources := [x for x in inputs.values() if x.requires_grad]:
        upstream = [(torch.randn(y.shape, generator=generator) + 0.5).to(case.torch_dtype).to(y) for y in results]
        results += torch.autograd.grad(results, sources, upstream)
    return [x.detach().cpu().double() for x in results]


def _errors(found: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [float((a - b).norm() / b.norm().clamp_min(1e-300)) for a, b in zip(found, exact, strict=True)]
