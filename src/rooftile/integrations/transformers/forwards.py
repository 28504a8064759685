"""Giving one module instance a new `forward`, and trying its own on the CPU."""

import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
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


def is_ours(module: Module, forward: Any) -> bool:
    return _MARK in vars(module) and forward is vars(module)[_MARK][0]


def is_wrapped(module: Module) -> bool:
    """Whether someone else has put a forward around ours."""
    return _MARK in vars(module) and vars(module).get("forward") is not vars(module)[_MARK][0]


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain_linear(module: Any) -> bool:
    """Whether its class and hooks leave it to multiply by its weight and add its bias."""
    return type(module) is torch.nn.Linear and not has_hooks(module) and type(module.weight) is torch.nn.Parameter


def runs_only(module: Module, function: Callable[..., Any]) -> bool:
    """Whether a call of the module reaches `function` with nothing around it."""
    return installed(module) is function and not is_wrapped(module) and not has_hooks(module)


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


def under_decorators(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a decorated function, in which the decorators call `change(the innermost)`."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if inner is None:
        return change(function)
    # A decorator's wrapper finds the function in its closure.
    if not any(cell.cell_contents is inner for cell in cells):
        raise Unsuited("a decorator hides its forward")
    cells = tuple(CellType(under_decorators(inner, change)) if c.cell_contents is inner else c for c in cells)
    return rebuilt(function, function.__globals__, cells)


def rebuilt(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...] | None) -> Any:
    twin = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def run_copy(module: Module, *args: Any, forward: Any = None, **replaced: Tensor | Module) -> Any:
    """The module's own forward in training mode, on a shallow copy with some parameters or children replaced."""
    # FSDP's classes cannot be copied in the usual way.
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), training=True, _parameters=dict(module._parameters), _modules=dict(module._modules))
    vars(twin).update(_buffers={name: x if x is None or x.is_meta else x.cpu() for name, x in module._buffers.items()})
    for name, value in replaced.items():
        vars(twin)["_modules" if isinstance(value, Module) else "_parameters"][name] = value
    try:
        with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return (forward or type(module).forward)(twin, *args)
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
