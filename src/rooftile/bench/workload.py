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
# A provider's function takes the inputs as keyword arguments.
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

    #: `dims` names the numbers of a shape, and `ranks` says how many numbers it may have.
    dims: str
    ranks: range
    variants: Sequence[str]
    #: Default shapes and their variants, for an accelerator and for the CPU.
    cases: Sequence[tuple[tuple[int, ...], str]]
    cpu_shape: tuple[int, ...]
    cpu_variants: Sequence[str] = ("plain",)
    ours: Callable[[Case], Function]
    #: The keyword arguments of further ways to call our op, by the suffix that each adds to the provider's name.
    modes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    #: Plain PyTorch, as users write it. It runs both eagerly and compiled.
    eager: Callable[[Case], Function]
    #: If this is set, the provider "torch-compile" runs it in place of a compiled `eager`.
    compiled: Callable[[Case], Function] | None = None
    peers: Mapping[str, Callable[[Case], Function]]
    #: Says whether the named provider runs a case.
    takes: Callable[[Case, str], bool] = lambda case, provider: True
    #: Variants in which each provider gets a new process.
    isolated: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class OpWorkload(Workload):
    """A single op, which has a reference and a floor."""

    #: Draws random inputs. Those that train require gradients.
    inputs: Callable[[Case, torch.device], Inputs]
    #: Returns the least seconds for forward alone and, if the op has a gradient, for forward and backward.
    floors: Callable[[Case, Inputs, Ceilings], tuple[float, ...]]
    #: Builds the reference, which is given a few rows at a time. A scalar result is summed over them.
    reference: Callable[[Case, Inputs], Function]
    #: Inputs that are not cut into rows for the reference.
    shared: Sequence[str] = ()
    #: Whether the reference needs all the rows at once.
    whole: bool = False
    #: The relative error above which a result is wrong, by variant. Other variants take their dtype's bound.
    tolerances: Mapping[str, float] = field(default_factory=dict)


def require(module: str) -> ModuleType:
    """Import a peer's module, or raise `Unavailable` if it is not installed."""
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
    """Return one of Liger's autograd Functions. Importing it by its path lets one process run both languages."""
    if language == "cutile":
        require("liger_kernel")
        try:
            importlib.import_module("cuda.tile")
        except ImportError as error:
            raise Unavailable("cuda-tile is not installed") from error
    package = "liger_kernel.ops.cutile.ops" if language == "cutile" else "liger_kernel.ops"
    function: Function = getattr(require(f"{package}.{module}"), name).apply
    return function
