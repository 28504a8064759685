"""A fused head under FSDP2, ZeRO-3 or tensor parallelism.

The head's weight is usable only inside a call of the module, whose hooks gather it and arrange for its gradient. So the
model's own call of the head is deferred, and the loss is computed inside a later call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed import dtensor
from rooftile.integrations.compat import _hooks, _modules, _origins, _transformers
from rooftile.integrations.transformers import closures, forwards
from rooftile.runtime.checks import is_dtensor

_FSDP = "torch.distributed.fsdp"


def is_sharded_linear(head: Any) -> bool:
    """Whether the head is an `nn.Linear` with nothing around it but sharding."""
    if next(kind for kind in type(head).__mro__ if not kind.__module__.startswith(_FSDP)) is not torch.nn.Linear:
        return False
    if _hooks.has_backward_hooks(head) or _hooks.has_global_hooks() or _modules.is_compiled(head):
        return False
    hooks = _hooks.forward_hooks(head)
    if not all(_gathers(hook) or _is_colwise(hook) for hook in hooks):
        return False
    return _only_multiplies(head, forwards.instance_forward(head)) and (bool(hooks) or is_dtensor(head.weight))


def loss_inside(head: Any, hidden: Tensor, loss: Callable[[Tensor, Tensor, Tensor | None], Any]) -> Tensor:
    """Call the head with `loss(input, weight, bias)` as its forward, and without the hook that would gather logits."""

    def forward(input: Any) -> Any:
        if not is_dtensor(head.weight):
            return loss(input, head.weight, head.bias)
        from torch.distributed.tensor import Replicate

        input = input if is_dtensor(input) else dtensor.replicated(input, head.weight.device_mesh)
        input = input.redistribute(placements=[Replicate()] * len(input.placements))
        return loss(input, head.weight, head.bias).to_local()

    with _modules.replacing_forward(head, forward, keep_hook=_gathers):
        result: Tensor = _modules.call_with_hooks(head, hidden)
    # FSDP may cast a module's output.
    return result.to(torch.promote_types(result.dtype, torch.float32))


def _gathers(hook: Any) -> bool:
    return _origins.home(hook).startswith((_FSDP, *_hooks.ZERO3_HOOKS))


def _is_colwise(hook: Any) -> bool:
    """Whether the hook belongs to PyTorch's `ColwiseParallel`, which only changes layouts."""
    functions = [getattr(x, "func", None) for x in closures.captured(hook).values()]
    return any(getattr(x, "__qualname__", "").startswith(_hooks.COLWISE_HOOK_PREFIX) for x in functions)


def _only_multiplies(head: Any, forward: Any) -> bool:
    """Whether `forward` is Linear's or ours, perhaps inside transformers' `ColwiseParallel` on a replicated input."""
    if forward is None or getattr(forward, "__func__", None) is torch.nn.Linear.forward:
        return True
    if patch := forwards.patch_behind(head, forward):
        return _only_multiplies(head, patch.previous)
    variables = closures.captured(forward)
    style: Any = variables.get(_transformers.PARALLEL_STYLE)
    if type(style).__name__ != "ColwiseParallel" or _transformers.PARALLEL_INNER_FORWARD not in variables:
        return False
    return style.input_layouts.is_replicate() and _only_multiplies(
        head, variables[_transformers.PARALLEL_INNER_FORWARD]
    )
