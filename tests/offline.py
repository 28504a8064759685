"""Finds the launches that the ops make, with no device, so that their kernels can be compiled for any."""

import importlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from harness import differentiate
from specs import SPECS

import rooftile
from rooftile.runtime import backends, replay

FAMILIES = [f"rooftile.ops.{path.parent.name}" for path in Path(rooftile.__file__).parent.glob("ops/*/launches.py")]


class Launch(NamedTuple):
    kernel: Any
    plan: Any
    args: list
    asserts: bool

    @property
    def name(self):
        return f"{self.kernel.fn.__module__.split('.')[2]}.{self.kernel.fn.__name__}"


def launches_of(step, language):
    """Nothing runs, so the results are whatever the allocator left."""
    seen = []

    def note(kernel, plan, device, *args, asserts=False, **constants):
        constants |= {"BLOCK": plan.block, "ROWS": plan.rows}
        seen.append(Launch(kernel, plan, [*args, *map(constants.get, kernel.arg_names[len(args) :])], asserts))

    with ExitStack() as stack:
        for module in [f"{family}.launches" for family in FAMILIES] + ["rooftile.ops.cross_entropy.triton_head"]:
            stack.enter_context(patch.object(importlib.import_module(module), "launch", note))
        stack.enter_context(patch.object(replay, "call", lambda function, operator, args: function(*args)))
        stack.enter_context(patch.multiple(backends, _chosen=language, _interpreting=lambda name: True))
        step()
    return seen


def every_op(width, dtype=torch.bfloat16, rows=(3, 5)):
    for op in SPECS.values():
        differentiate(op.function, op.inputs(rows, width, dtype))


def kernels_of(language):
    """The names of all kernels. Unlike device functions, they end with the block that `launch` passes."""
    modules = [
        importlib.import_module(f"{f}.{language}") for f in FAMILIES if importlib.util.find_spec(f"{f}.{language}")
    ]
    found = [x for module in modules for x in vars(module).values() if hasattr(x, "arg_names")]
    return {Launch(x, None, [], False).name for x in found if x.arg_names[-1] == "BLOCK"}
