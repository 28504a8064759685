"""PyTorch's compiler, tracers and loss scaling."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]
Function = TypeVar("Function", bound=Callable[..., Any])
#: `F.linear` as PyTorch defines it, whatever a program has put in its place.
LINEAR = torch._C._nn.linear


def run_while_tracing(function: Function) -> Function:
    """Act as `torch.compiler.assume_constant_result`, but without importing the compiler, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Function) -> Function:
    """Act as `torch.compiler.disable`, but import the compiler only at the function's first call."""
    return cast(Function, _disable_dynamo(function))


def is_traced() -> bool:
    """Whether `torch.jit` or a transform such as `vmap` is at work. Neither can follow our kernels."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_faking() -> bool:
    """Whether new tensors have no values, as under `FakeTensorMode`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def set_handles_loss_scaling(optimizer: Any, handles: bool) -> None:
    """Tell GradScaler whether the optimiser handles loss scaling.

    If it does not, GradScaler unscales the gradients itself, and skips the step after an overflow.
    """
    optimizer._step_supports_amp_scaling = handles
