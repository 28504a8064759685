"""Listing a model's modules without walking its tree anew each time.

A step of DPO with adapters lists them some twenty times, in TRL, PEFT and accelerate, while the GPU has nothing to do.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch.nn import Module

from rooftile.integrations.compat import _modules, _peft


class Walks:
    def __init__(self) -> None:
        #: The modules as they were last found, the outer modules that each hold most of them, and the cached results of
        #: those outer modules' `named_modules`.
        self._modules: list[Module] = []
        self._roots: list[Module] = []
        self._listed: dict[tuple[Module, bool], list[tuple[str, Module]]] = {}
        self._clearing = ExitStack()

    def begin_step(self, modules: list[Module]) -> None:
        """Start a step. Pass all the model's modules, or an empty list if they may change within the step."""
        if modules != self._modules:
            large = [x for x in modules if 2 * len(_modules.within(x)) > len(modules)]
            usual = [x for x in large if type(x).named_modules is Module.named_modules]
            self._modules, self._roots, self._listed = modules, [x for x in usual if "named_modules" not in vars(x)], {}

    @contextmanager
    def remembered(self) -> Iterator[None]:
        """Within the block, cache `named_modules`, and work out PEFT's status of the adapters only if it is read.

        Use this only around library code that leaves the module tree alone.
        """
        with ExitStack() as replaced:
            for root in self._roots:
                replaced.enter_context(_modules.replacing(root, named_modules=partial(self._list, root)))
                if (describe := getattr(type(root), "get_model_status", None)) is not None:
                    status = partial(_AdapterStatus, partial(describe, root), self._modules)
                    replaced.enter_context(_modules.replacing(root, get_model_status=status))
            yield

    def clear_gradients_quickly(self, model: Module) -> None:
        """Have the model's next `zero_grad` go through the step's modules, and not walk the tree."""
        self.end_step()
        if model in self._roots and type(model).zero_grad is Module.zero_grad and "zero_grad" not in vars(model):
            self._clearing.enter_context(_modules.replacing(model, zero_grad=partial(self._zero_grad, model)))

    def end_step(self) -> None:
        self._clearing.close()

    def _zero_grad(self, model: Module, set_to_none: bool = True) -> None:
        self.end_step()
        if not set_to_none:
            return model.zero_grad(False)
        for parameter in [x for module in self._modules for x in _modules.parameters(module).values() if x is not None]:
            parameter.grad = None

    def _list(self, root: Module, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        walk: Iterator[Any] = Module.named_modules(root, memo, prefix, remove_duplicate)
        if memo is not None or prefix:
            return walk
        if (root, remove_duplicate) not in self._listed:
            self._listed[root, remove_duplicate] = list(walk)
        return iter(self._listed[root, remove_duplicate])


class _AdapterStatus:
    """Stands in for PEFT's status, of which `disable_adapter` reads one flag. The whole takes longer than a forward."""

    def __init__(self, describe: Callable[[], Any], modules: list[Module]) -> None:
        self._describe = cache(describe)
        if _peft.all_adapters_are_enabled(modules):
            self.enabled = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._describe(), name)
