"""Helpers for the tools that profile and compile: they read a case's short name, and run it with no check."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rooftile.bench.providers import WORKLOADS
from rooftile.bench.workload import Case, Function, Inputs


def cases(text: str, dtype: str = "bfloat16") -> list[Case]:
    """Return the cases that `OP`, `OP:VARIANT` or `OP:VARIANT:SHAPE` names."""
    op, variant, shape = [*text.split(":"), "", ""][:3]
    if shape:
        return [Case(op, tuple(map(int, shape.split("x"))), variant or "plain", dtype)]
    return [Case(op, sizes, name, dtype) for sizes, name in WORKLOADS[op].cases if variant in ("", name)]


def stepper(function: Function, inputs: Inputs, warm: bool = True) -> Function:
    """Return a function that runs forward and backward. With `warm`, it has already run once."""
    upstream: list[Tensor] = []

    def step() -> None:
        leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
        outputs = tree_leaves(function(**leaves))
        if sources := [x for x in leaves.values() if x.requires_grad]:
            upstream[:] = upstream or [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in outputs]
            torch.autograd.grad(outputs, sources, upstream)

    if warm:
        step()
    return step
