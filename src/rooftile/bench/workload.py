"""What the benchmark needs to know of an op."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.runtime.devices import default_device, fp8_formats

Inputs = dict[str, Tensor]
# Takes the inputs by name.
Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    variant: str = "plain"
    dtype: str = "bfloat16"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def title(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.dtype}" + f" {self.variant}" * (
            self.variant != "plain"
        )


class Unavailable(Exception):
    """A provider is not installed, or does not take this case."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Cases, and the providers that compete on them."""

    #: What a shape's numbers are, and how many it may have.
    dims: str
    ranks: range
    variants: Sequence[str]
    #: Default shapes and their variants, for an accelerator and for the CPU.
    cases: Sequence[tuple[tuple[int, ...], str]]
    cpu_shape: tuple[int, ...]
    cpu_variants: Sequence[str] = ("plain",)
    ours: Callable[[Case], Function]
    #: Further ways to call our op, by a suffix for the provider's name.
    modes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    #: Plain PyTorch, as users write it. It runs both eagerly and compiled.
    eager: Callable[[Case], Function]
    #: In place of compiling `eager`.
    compiled: Callable[[Case], Function] | None = None
    peers: Mapping[str, Callable[[Case], Function]]
    #: Whether a provider, by its name, runs a case.
    takes: Callable[[Case, str], bool] = lambda case, provider: True
    #: Variants in which each provider gets a new process.
    isolated: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class OpWorkload(Workload):
    """A single op, which has a reference and a floor."""

    #: Random inputs, of which those that train require gradients.
    inputs: Callable[[Case, torch.device], Inputs]
    #: The least seconds for forward alone, and, if the op has a gradient, for forward and backward.
    floors: Callable[[Case, Inputs, Ceilings], tuple[float, ...]]
    #: The oracle. It is given a few rows at a time, and a scalar result is summed over them.
    reference: Callable[[Case, Inputs], Function]
    #: Inputs that are not cut into rows for the reference.
    shared: Sequence[str] = ()
    #: Whether the reference needs all the rows at once.
    whole: bool = False
    #: The relative error above which a result is wrong, for the variants that do not take their dtype's.
    tolerances: Mapping[str, float] = field(default_factory=dict)


def require(module: str) -> ModuleType:
    """Import a peer."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{(error.name or module).split('.')[0]} is not installed") from error


def require_fp8() -> None:
    if not fp8_formats(default_device()):
        raise Unavailable("this device has no FP8")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def liger(module: str, name: str, language: str) -> Function:
    """One of Liger's autograd Functions. Importing it by path gets both languages into one process."""
    if language == "cutile":
        require("liger_kernel")
        try:
            importlib.import_module("cuda.tile")
        except ImportError as error:
            raise Unavailable("cuda-tile is not installed") from error
    package = "liger_kernel.ops.cutile.ops" if language == "cutile" else "liger_kernel.ops"
    function: Function = getattr(require(f"{package}.{module}"), name).apply
    return function
