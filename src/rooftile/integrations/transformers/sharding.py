"""A head under FSDP2 or tensor parallelism. Its weight is usable only inside a call of the module, where the hooks
gather it and arrange for its gradient. So the model's own call is put off, and the loss makes it instead.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.integrations.transformers import forwards
from rooftile.runtime.checks import is_dtensor

_FSDP = "torch.distributed.fsdp"


def is_sharded_linear(head: Any) -> bool:
    """Whether it is a Linear, with nothing around it but sharding."""
    if next(kind for kind in type(head).__mro__ if not kind.__module__.startswith(_FSDP)) is not torch.nn.Linear:
        return False
    hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    known = all(_is_fsdp(hook) or _is_colwise(hook) for hook in hooks) and _is_known(head, vars(head).get("forward"))
    others = head._backward_hooks or head._backward_pre_hooks or head._compiled_call_impl
    return known and not others and (bool(hooks) or is_dtensor(head.weight))


def deferring(head: Any, stand_in: Callable[[Tensor], Any]) -> Any:
    """Within the block, calling the head runs `stand_in` and no hook."""
    return _replacing(head, _call_impl=stand_in)


def is_deferring(head: Any) -> bool:
    return "_call_impl" in vars(head)


def call(head: Any, hidden: Tensor) -> Any:
    """The head's own call, even within `deferring`."""
    return type(head)._call_impl(head, hidden)


def loss_inside(head: Any, hidden: Tensor, loss: Callable[[Tensor, Tensor, Tensor | None], Any]) -> Tensor:
    """`loss(input, weight, bias)`, in place of the head's forward. Nothing is left to gather logits."""

    def forward(input: Any) -> Any:
        if not is_dtensor(head.weight):
            return loss(input, head.weight, head.bias)
        input = input if is_dtensor(input) else dtensor.replicated(input, head.weight.device_mesh)
        from torch.distributed.tensor import Replicate

        return loss(
            input.redistribute(placements=[Replicate()] * len(input.placements)), head.weight, head.bias
        ).to_local()

    hooks = OrderedDict((key, hook) for key, hook in head._forward_hooks.items() if _is_fsdp(hook))
    with _replacing(head, forward=forward, _forward_hooks=hooks):
        result: Tensor = call(head, hidden)
    # FSDP may cast a module's output.
    return result.to(torch.promote_types(result.dtype, torch.float32))


@contextmanager
def _replacing(module: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)


def _is_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in function.__closure__ or ()), strict=True))


def _is_colwise(hook: Any) -> bool:
    """PyTorch's style, whose hooks only change layouts."""
    functions = [getattr(x, "func", None) for x in _closure(hook).values()]
    return any(getattr(x, "__qualname__", "").startswith("ColwiseParallel._prepare_") for x in functions)


def _is_known(head: Any, forward: Any) -> bool:
    """Linear's own forward or ours, perhaps inside transformers' column-wise style with a replicated input."""
    if (
        forward is None
        or getattr(forward, "__func__", None) is torch.nn.Linear.forward
        or forwards.is_ours(head, forward)
    ):
        return True
    style = _closure(forward).get("self")
    if type(style).__name__ != "ColwiseParallel" or not style.input_layouts.is_replicate():  # type: ignore[union-attr]
        return False
    return "original_forward" in _closure(forward) and _is_known(head, _closure(forward)["original_forward"])
