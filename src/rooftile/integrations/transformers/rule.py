"""What a patched part consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch.nn import Module

from rooftile.integrations.transformers import forwards
from rooftile.ops.fp8.scaling import Fp8Recipe

P = TypeVar("P", bound=forwards.Patch)


class Unsuited(Exception):
    """A probe's reason for leaving a module as it is."""


@dataclass(frozen=True)
class Request:
    """The arguments of `patch` that probes need."""

    model: Module
    skip_eval_logits: bool
    recompute_activation: bool
    fp8: Fp8Recipe | None = None
    checkpoint: str | None = None

    def holders_of(self, module: Module) -> list[Module]:
        """The modules of the model that it lies within."""
        name = next(name for name, x in self.model.named_modules() if x is module)
        parts = name.split(".") if name else []
        return [self.model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


@dataclass(frozen=True)
class Rule(Generic[P]):
    #: The part's name in the report.
    part: str
    #: Whether a module looks like this part, and so gets an entry in the report.
    match: Callable[[Module], bool]
    #: Tries the module's own code, and returns a patch that equals it or raises `Unsuited`. It changes nothing.
    probe: Callable[[Module, Request], P]
    install: Callable[[Module, P], None] = forwards.install
    #: The keyword of `patch` that turns the part on, where that is not its name.
    keyword: str | None = None
    #: Most models have no such part, so the report does not say that it is missing.
    optional: bool = False
