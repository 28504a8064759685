"""Trials: running a module's own code on a small CPU input, to find out what it computes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from rooftile.integrations.compat import _hooks, _hub, _modules, _origins, _transformers
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.config_view import ConfigView
from rooftile.integrations.transformers.rule import Unsuited

_TRIAL = "rooftile_trial"


def require_own_forward(module: Module, arguments: int | None = None) -> None:
    if forwards.beneath_patches(module) is not None:
        raise Unsuited("something else has replaced its forward")
    if arguments is not None and len(inspect.signature(type(module).forward).parameters) != 1 + arguments:
        raise Unsuited("its forward takes further arguments")


def require_no_liger(module: Module) -> None:
    for forward in type(module).forward, forwards.foreign_forward(module):
        if _origins.home(forward).startswith("liger_kernel."):
            raise Unsuited("Liger-Kernel already runs it")


def replica(module: Module, replacements: Mapping[str, Tensor | Module]) -> Any:
    """Return a copy of the module for a trial, with some parameters or children replaced.

    The copy and its children are in training mode, have no hooks, and run their classes' forwards.
    """
    copy = _modules.shallow_copy(module)
    copy.training = True
    for name in "forward", "_rooftile_patches", *_transformers.CHECKPOINTING[1:]:
        vars(copy).pop(name, None)
    if hasattr(copy, "gradient_checkpointing"):
        vars(copy)["gradient_checkpointing"] = False
    children, buffers = _modules.children(copy), _modules.buffers(copy)
    buffers.update({name: _on_cpu(x) for name, x in buffers.items() if x is not None})
    children.update(
        {name: replica(x, {}) for name, x in children.items() if x is not None and name not in replacements}
    )
    for name, value in replacements.items():
        # FSDP1 keeps parameters as plain attributes.
        vars(copy).pop(name, None)
        (children if isinstance(value, Module) else _modules.parameters(copy))[name] = value  # type: ignore[assignment]
    return copy


def _on_cpu(buffer: Tensor) -> Tensor:
    """Return the buffer on the CPU. A buffer on the meta device has no values yet, so it gets random ones."""
    return sample(*buffer.shape).abs().to(buffer.dtype) if buffer.is_meta else buffer.cpu()


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function on the CPU, isolated from the caller's random state, autocast and process-wide hooks.

    If it raises, raise `Unsuited`.
    """
    try:
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            _hooks.without_global_hooks(),
        ):
            return function(*args, **kwargs)
    except Exception as error:
        raise Unsuited(f"its forward does not run on a small CPU input ({type(error).__name__})") from error


def differentiate(function: Callable[[Tensor], Any], input: Tensor) -> tuple[Tensor, Tensor]:
    """`run` a function of one tensor. Return its output, and that tensor's gradient."""

    def both() -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            output = function(source := input.clone().requires_grad_())
            return output.detach(), torch.autograd.grad(output, source, sample(*output.shape).to(output.dtype))[0]

    found: tuple[Tensor, Tensor] = run(both)
    return found


class _TrialConfig(ConfigView):
    """A config that names a trial's own attention function and mask, and counts how often it is asked for that name."""

    def __getattr__(self, name: str) -> Any:
        if name != _transformers.IMPLEMENTATION:
            return super().__getattr__(name)
        vars(self)["implementation_reads"] += 1
        return _TRIAL


def config_with(config: Any, attend: Callable[..., Any], mask: Any = None) -> Any:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_TRIAL, lambda module, *args, **kwargs: module.config.attend(module, *args, **kwargs))
    AttentionMaskInterface.register(_TRIAL, lambda config, **_: config.mask)
    return _TrialConfig(config, attend=attend, mask=mask, implementation_reads=0)


def draws(op: Any, kwargs: Any) -> bool:
    """Whether an operation draws from the global random generator. `sample` has its own, and so does not count."""
    return torch.Tag.nondeterministic_seeded in op.tags and not (kwargs or {}).get("generator")


def goes_along(op: Any, args: Any, output: Any, lengths: tuple[int, ...]) -> bool:
    """Whether an operation is a convolution, or an `arange` or a `cumsum` over as many elements as there are tokens.

    A count of positions, or a limit on an expert's tokens, may show in the results only after thousands of tokens.
    """
    if op.overloadpacket is torch.ops.aten.arange:
        return len(output) in lengths
    if op.overloadpacket is torch.ops.aten.cumsum:
        return output.shape[args[1]] in lengths
    return op.overloadpacket is torch.ops.aten.convolution


class RefusingCounts(TorchDispatchMode):
    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if goes_along(op, args, output := op(*args, **kwargs or {}), (self._length,)):
            raise Unsuited("it counts positions")
        return output


def required_arguments(module: Module) -> dict[str, None]:
    """Map to None each argument of the module's forward, after the first, that has no default."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    return {p.name: None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}


class Stub(Module):
    """In a replica, a child that runs `function`."""

    def __init__(self, function: Callable[..., Any], with_keywords: bool = False) -> None:
        super().__init__()
        self.function, self.with_keywords = function, with_keywords
        # Some forwards cast an input to the dtype of the weight that it will meet.
        self.weight = sample(1)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if self.with_keywords else self.function(*args, *kwargs.values())


def refusing_stubs(module: Module) -> dict[str, Module]:
    """Return stubs that raise if a child is called. The wrapper of a function that the Hub may replace gets none."""
    return {name: Stub(_refuse) for name, x in _modules.children(module).items() if not _hub.is_hub_function(x)}


def _refuse(*_: Any) -> None:
    raise Unsuited("it calls another child")


def linear_stubs(module: Module, names: Sequence[str], last_width: int) -> dict[str, Module]:
    """Return stubs that multiply by random matrices. All but the last have the real children's output widths."""
    widths = [*(getattr(_modules.children(module)[name], "out_features", None) for name in names[:-1]), last_width]
    if not all(type(x) is int for x in widths):
        raise Unsuited("a projection does not say how wide it is")
    return {name: Stub(partial(_linear, i, widths[i])) for i, name in enumerate(names)}


def _linear(number: int, outputs: Any, x: Tensor) -> Tensor:
    return x @ sample(outputs + number, x.shape[-1])[number:].T.to(x.dtype)


def sample(*shape: int) -> Tensor:
    """Return normally distributed values that depend only on the shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def rows_of_every_scale(width: int) -> Tensor:
    """Return random rows that range from tiny to huge.

    An eps shows in the small rows, and a clamp in the large ones.
    """
    scales = torch.tensor([1e-4, 1e-2, 1.0, 30.0, 1e3], dtype=torch.float32, device="cpu")
    return sample(len(scales), width) * scales[:, None]


def agrees(found: Any, expected: Tensor) -> bool:
    """Whether at least 99% of the elements are close, relative to their row's largest value.

    The tolerance is below a 16-bit step, so this also tells apart formulas that round in different places.
    """
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    off = (found.double() - expected).abs() > 1e-5 * expected.abs().amax(-1, keepdim=True)
    # A NaN or an inf fails no comparison with a bound, and so would agree with every formula.
    return bool(found.isfinite().all() and expected.isfinite().all() and off.float().mean() <= 0.01)


def same(found: Any, expected: Any) -> bool:
    """Whether two nests of tensors and other values are equal."""
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        return found.shape == expected.shape and torch.allclose(found, expected, equal_nan=True)
    if isinstance(found, dict) and isinstance(expected, dict):
        return found.keys() == expected.keys() and same(list(found.values()), list(expected.values()))
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        return len(found) == len(expected) and all(map(same, found, expected))
    return type(found) is type(expected) and (not isinstance(found, int | float | str | type) or found == expected)
