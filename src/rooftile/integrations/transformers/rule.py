"""`Rule`, which says how to find, test and patch one kind of module, and the `Request` that its probe gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from torch.nn import Module, ModuleList

from rooftile.integrations.compat import _modules, _transformers
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.planning import Planner
from rooftile.integrations.transformers.report import Work
from rooftile.ops.fp8.scaling import Fp8Recipe

P = TypeVar("P", bound=forwards.Patch)
T = TypeVar("T")


class Unsuited(Exception):
    """A probe's reason for leaving a module as it is."""


@dataclass(frozen=True)
class Request:
    """The arguments of `patch` that probes need."""

    model: Module
    skip_eval_logits: bool = False
    fp8: Fp8Recipe | None = None
    checkpoint: str | None = None
    unpad: bool | str = True
    memory_limit: int | None = None
    work: Work = field(default_factory=Work)
    _found: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def names(self) -> dict[Module, str]:
        """Each module of the model, with its name."""
        return {module: name for name, module in self.model.named_modules()}

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.model, self.memory_limit, head_in_fp8=self.fp8 is not None and self.fp8.head)

    @cached_property
    def first_layer(self) -> Module | None:
        """The first layer of the language model, which comes after any tower or encoder."""
        decoder = self.model.get_decoder() if hasattr(self.model, "get_decoder") else self.model  # type: ignore[operator]
        lists = [x for x in decoder.children() if isinstance(x, ModuleList) and len(x)]
        lists = lists or [
            x for x in decoder.modules() if isinstance(x, ModuleList) and any(map(_transformers.is_layer, x))
        ]
        return _modules.unwrapped(max(lists[::-1], key=len)[0]) if lists else None

    def once(self, key: Any, trial: Callable[[], T]) -> T:
        """Return what a trial finds. Several parts may need it, and it runs only for the first."""
        if key not in self._found:
            self._found[key] = trial()
        found: T = self._found[key]
        return found

    def holders_of(self, module: Module) -> list[Module]:
        """Return the module's ancestors in the model, from the root down."""
        parts = self.names[module].split(".") if self.names[module] else []
        return [self.model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]

    def shapes_of(self, module: Module) -> dict[str, tuple[int, ...]]:
        """Return the full shapes of the module's own parameters, as its forward sees them however they are sharded."""
        own = {name: _modules.whole_shape(x) for name, x in _modules.parameters(module).items() if x is not None}
        return own | self._flattened.get(module, {})

    @cached_property
    def _flattened(self) -> dict[Module, dict[str, tuple[int, ...]]]:
        return _modules.flattened_shapes(self.model)


@dataclass(frozen=True)
class Rule(Generic[P]):
    #: The part's name in the report.
    part: str
    #: Whether a module looks like this part, and so gets an entry in the report.
    match: Callable[[Module], bool]
    #: This function tries the module's own code, and returns an equivalent patch or raises `Unsuited`. It changes
    #: nothing. If it returns None, the module needs no patch of its own, and gets no entry.
    probe: Callable[[Module, Request], P | None]
    install: Callable[[Module, P], None] = forwards.install
    #: The keyword of `patch` that turns the part on, if that is not the part's name. "any" turns it on whenever any
    #: part of a layer is on.
    keyword: str | None = None
    #: Whether most models lack this part, in which case the report does not say that it is missing.
    optional: bool = False


def feature(
    part: str,
    match: Callable[[Module], bool],
    kind: type[P],
    probe: Callable[[Module, P, Request], str],
    keyword: str | None = None,
    dormant: bool = False,
) -> Rule[forwards.Patch]:
    """Make the rule for a part that has no patch of its own, because the module's patch of class `kind` carries it out.

    `probe` returns the report's note, or "" if the part has nothing to show for this module.
    """

    def probe_with_host(module: Module, request: Request) -> forwards.Patch:
        if (host := forwards.find(module, kind)) is None:
            raise Unsuited(kind.missing)
        entry = forwards.Patch()
        entry.note, host.features[part] = probe(module, host, request), entry.activity
        entry.dormant = dormant or not entry.note
        return entry

    return Rule(part, match, probe_with_host, lambda *_: None, keyword, optional=dormant)
