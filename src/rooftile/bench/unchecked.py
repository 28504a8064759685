"""Naming cases in a few words, and running them with no check, as the tools that profile and compile do."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rooftile.bench.providers import WORKLOADS
from rooftile.bench.workload import Case, Function, Inputs


def cases(text: str) -> list[Case]:
    """Read `OP`, `OP:VARIANT` or `OP:VARIANT:SHAPE`."""
    op, variant, shape = [*text.split(":"), "", ""][:3]
    if shape:
        return [Case(op, tuple(map(int, shape.split("x"))), variant)]
    return [Case(op, sizes, name) for sizes, name in WORKLOADS[op].cases if variant in ("", name)]


def stepper(function: Function, inputs: Inputs) -> Function:
    """Return a call of forward and backward, which has run once."""
    upstream: list[Tensor] = []

    def step() -> None:
        leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
        outputs = tree_leaves(function(**leaves))
        if sources := [x for x in leaves.values() if x.requires_grad]:
            upstream[:] = upstream or [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in outputs]
            torch.autograd.grad(outputs, sources, upstream)

    step()
    return step
