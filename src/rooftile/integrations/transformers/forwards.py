"""Giving one module instance a new `forward`, and trying its own on the CPU."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_MARK = "_rooftile_forward"


class Unsuited(Exception):
    """Why a module is left as it is."""


def install(module: Module, function: Callable[..., Any], *args: Any) -> None:
    """Make `function(module, *args, ...)` the forward. Unlike a closure, a partial is copied and pickled with it."""
    forward: Any = partial(function, module, *args)
    # Trainer and `generate` read the signature. Annotations might not pickle.
    parameters = inspect.signature(module.forward).parameters.values()
    forward.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    vars(module).update({_MARK: (forward, vars(module).get("forward")), "forward": forward})


def installed(module: Module) -> Callable[..., Any] | None:
    """The function that `install` was given."""
    return vars(module)[_MARK][0].func if _MARK in vars(module) else None


def is_wrapped(module: Module) -> bool:
    """Whether someone else has put a forward around ours."""
    return _MARK in vars(module) and vars(module).get("forward") is not vars(module)[_MARK][0]


def uninstall(module: Module) -> None:
    """Another's wrapper holds on to our forward, so that one stays, and only passes its calls on."""
    wrapped, (forward, previous) = is_wrapped(module), vars(module).pop(_MARK)
    if wrapped:
        original = previous or partial(type(module).forward, module)
        forward.__setstate__((original, (), {}, vars(forward)))
    elif previous is None:
        del module.forward
    else:
        module.forward = previous


def require_own_forward(module: Module, arguments: int | None = None) -> None:
    if "forward" in vars(module):
        raise Unsuited("something else has replaced its forward")
    if arguments is not None and len(inspect.signature(module.forward).parameters) != arguments:
        raise Unsuited("its forward takes further arguments")


def run_copy(module: Module, *args: Any, **replaced: Tensor | Module) -> Any:
    """The module's own forward in training mode, on a shallow copy with some parameters or children replaced."""
    twin = copy.copy(module)
    vars(twin).update(training=True, _parameters=dict(module._parameters), _modules=dict(module._modules))
    vars(twin).update(_buffers={name: x if x is None or x.is_meta else x.cpu() for name, x in module._buffers.items()})
    for name, value in replaced.items():
        vars(twin)["_modules" if isinstance(value, Module) else "_parameters"][name] = value
    try:
        with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return type(module).forward(twin, *args)
    except Exception as error:
        raise Unsuited(f"its forward does not run on a small CPU input ({type(error).__name__})") from error


def sample(*shape: int) -> Tensor:
    """Normal values that depend only on the shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agrees(found: Any, expected: Tensor) -> bool:
    """Row by row. In 16 bits nearly every element must be equal, which tells where a formula rounds."""
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    off = (found.double() - expected).abs() > 1e-5 * expected.abs().amax(-1, keepdim=True)
    return bool(off.float().mean() <= 0.01)
