"""Running a module's own code on a small CPU input, to find out what it computes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import _compat
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.rule import Unsuited


def require_own_forward(module: Module, arguments: int | None = None) -> None:
    if forwards.foreign_forward(module) is not None:
        raise Unsuited("something else has replaced its forward")
    if arguments is not None and len(inspect.signature(type(module).forward).parameters) != 1 + arguments:
        raise Unsuited("its forward takes further arguments")


def require_no_liger(module: Module) -> None:
    for forward in type(module).forward, forwards.foreign_forward(module):
        if _compat.home(forward).startswith("liger_kernel."):
            raise Unsuited("Liger-Kernel already runs it")


def replica(module: Module, replacements: Mapping[str, Tensor | Module]) -> Any:
    """A copy to try things on, with some parameters or children replaced.

    It and its children are in training mode, and have no hooks and their classes' forwards.
    """
    copy = _compat.shallow_copy(module)
    copy.training = True
    vars(copy).pop("forward", None)
    children, buffers = _compat.children(copy), _compat.buffers(copy)
    buffers.update({name: _on_cpu(x) for name, x in buffers.items() if x is not None})
    children.update(
        {name: replica(x, {}) for name, x in children.items() if x is not None and name not in replacements}
    )
    for name, value in replacements.items():
        # The first FSDP keeps parameters as plain attributes.
        vars(copy).pop(name, None)
        (children if isinstance(value, Module) else _compat.parameters(copy))[name] = value  # type: ignore[assignment]
    return copy


def _on_cpu(buffer: Tensor) -> Tensor:
    """One on the meta device has no values yet, so any will do."""
    return sample(*buffer.shape).abs().to(buffer.dtype) if buffer.is_meta else buffer.cpu()


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A call that neither the caller's random state, autocast nor process-wide hooks see or affect."""
    try:
        with (
            torch.random.fork_rng([]),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            _compat.without_global_hooks(),
        ):
            return function(*args, **kwargs)
    except Exception as error:
        raise Unsuited(f"its forward does not run on a small CPU input ({type(error).__name__})") from error


def required_arguments(module: Module) -> dict[str, None]:
    """None for each argument after the first that the module's forward has no default for."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    return {p.name: None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}


class Stub(Module):
    """In a replica, a child that runs `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # Some forwards cast an input to the dtype of the weight that it will meet.
        self.weight = sample(1)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, *kwargs.values())


def sample(*shape: int) -> Tensor:
    """Normal values that depend only on the shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def rows_of_every_scale(width: int) -> Tensor:
    """An eps shows in the small rows, and a clamp in the large ones."""
    scales = torch.tensor([1e-4, 1e-2, 1.0, 30.0, 1e3], dtype=torch.float32, device="cpu")
    return sample(len(scales), width) * scales[:, None]


def agrees(found: Any, expected: Tensor) -> bool:
    """Compares row by row. The bound is below a 16-bit step, so it also tells where a formula rounds."""
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    off = (found.double() - expected).abs() > 1e-5 * expected.abs().amax(-1, keepdim=True)
    return bool(off.float().mean() <= 0.01)
