"""Connects ops to their kernels. A family is a set of related kernels, with one module per kernel language."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from rooftile.runtime import operators, records, tape
from rooftile.runtime.backends import Backend, Language
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import Launcher
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Tuning

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Fill = Callable[..., None]


@dataclass(frozen=True, eq=False)
class Family(Generic[T]):
    tuning: Tuning[T]
    #: Each language's kernel module is imported on first use, so that importing rooftile needs only PyTorch.
    modules: dict[Language, str]

    def launcher(self, language: Language, device: torch.device) -> Launcher[T]:
        return _launcher(self, language, device, profile_for(device))

    def filler(self, with_kernels: Fill, in_pytorch: Fill | None = None) -> Fill:
        """Return a function `fill(backend, outputs, *args)` that fills the outputs on any back end.

        `fill` calls `with_kernels(launcher, outputs, *args)` or `in_pytorch(outputs, *args)`. `args[0]` must be a
        tensor. Both functions may omit trailing arguments that only say what to allocate.
        """
        count = _own_arguments(with_kernels)

        def fill(backend: Backend, outputs: Any, *args: Any) -> None:
            if backend == "torch":
                assert in_pytorch is not None
                return in_pytorch(outputs, *args[:count])
            device = args[0].device
            launcher = _launcher(self, backend, device, profile_for(device))
            if not launcher.profile.widen_bf16:
                return with_kernels(launcher, outputs, *args[:count])
            wide_outputs, *wide_args = records.map_tensors(_widen_bf16, (outputs, *args[:count]))
            with_kernels(launcher, wide_outputs, *wide_args)
            for output, result in zip(records.tensors(outputs), records.tensors(wide_outputs), strict=True):
                if result is not output:
                    output.copy_(result)

        return fill

    def operator(self, with_kernels: Fill, in_pytorch: Fill | None = None, *, taped: bool = False) -> Callable[[F], F]:
        """Return a decorator that turns `allocate(backend, *args)` into a PyTorch operator of the same name.

        The operator allocates its outputs and then fills them, as `filler` describes. `taped` caches each call's
        allocations and launches to save CPU time. It requires `with_kernels` to obey the rules of `tape.call`.
        """
        fill, count = self.filler(with_kernels, in_pytorch), _own_arguments(with_kernels)

        def decorate(allocate: F) -> F:
            def on_triton(launcher: Launcher[T], *args: Any) -> Any:
                with_kernels(launcher, outputs := allocate("triton", *args), *args[:count])
                return outputs

            @functools.wraps(allocate)
            def run(backend: Backend, *args: Any) -> Any:
                if taped and backend == "triton":
                    launcher = self.launcher(backend, args[0].device)
                    if launcher.profile.direct_launch and not launcher.profile.widen_bf16:
                        return tape.call(on_triton, launcher, args)
                outputs = allocate(backend, *args)
                fill(backend, outputs, *args)
                return outputs

            return cast(F, operators.define(allocate.__name__.removeprefix("_"), allocate)(run))

        return decorate


@functools.lru_cache(256)
def _launcher(family: Family[T], language: Language, device: torch.device, profile: Profile) -> Launcher[T]:
    return Launcher(import_module(family.modules[language]), device, profile, family.tuning.tiles(profile, language))


def _own_arguments(with_kernels: Fill) -> int:
    """Count the function's parameters, other than the launcher and the outputs."""
    return len(inspect.signature(with_kernels).parameters) - 2


def _widen_bf16(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x
