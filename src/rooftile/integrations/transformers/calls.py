"""Recording how a module's forward passes its arguments on, so that the engine can make the same calls."""

import inspect
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import closures
from rooftile.integrations.transformers.rule import Unsuited

#: A keyword that no forward names. A trial passes it to see where `**kwargs` go.
EXTRA = "rooftile_extra"
#: Models pass `LOSS_KEYWORDS` on to their layers, though only the loss needs them. `DOCUMENT_KEYWORDS` mark the
#: boundaries of packed documents for FlashAttention.
LOSS_KEYWORDS = {"num_items_in_batch", "shift_labels"}
DOCUMENT_KEYWORDS = {"seq_idx"} | {f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"}
#: The keyword through which a hybrid model's `DecoderCall` reaches the layers that get no `Mask`.
CALL = "rooftile_call"


class Argument:
    """A placeholder for the argument of this name in a trial. A forward can do nothing with it but pass it on."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> bool:
        raise TypeError(f"it depends on its {self.name}")


class Signature:
    """The parameters of a module's forward. The first one takes the hidden states."""

    def __init__(self, module: Module) -> None:
        forward = type(module).forward
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not named:
            raise Unsuited("its forward names no arguments")
        self.names = [p.name for p in named]
        self.defaults = {p.name: None if p.default is p.empty else p.default for p in named}
        self.takes_extras = any(p.kind is p.VAR_KEYWORD for p in parameters)
        #: The keywords that the forward might look up among its `**kwargs`.
        self.looked_up = sorted(closures.keys_in(forward) - {*self.names})

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **{self.names[i]: x for i, x in enumerate(args)}, **kwargs}

    def extras(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in arguments.items() if name not in self.defaults}

    def placeholders(self, names: list[str]) -> dict[str, Any]:
        """Return keywords for a trial: an `Argument` for each of these names, and defaults for the other parameters."""
        given = {name: Argument(name) if name in names else self.defaults[name] for name in self.names[1:]}
        return given | ({EXTRA: Argument(EXTRA)} if self.takes_extras else {})


class Forwarding(NamedTuple):
    """One call that a forward makes. Each of its arguments is a constant or an `Argument`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    passes_extras: bool

    @staticmethod
    def seen(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: dict[str, Tensor | None]) -> "Forwarding":
        """Record a call that was seen in a trial. `tensors` names each tensor that may be among its arguments."""

        def described(x: Any) -> Any:
            if x is None or isinstance(x, Argument | bool | int | float | str):
                return x
            for name, tensor in tensors.items():
                if x is tensor:
                    return Argument(name)
            raise Unsuited("it passes on something that it has computed itself")

        keywords = {name: described(x) for name, x in kwargs.items() if name != EXTRA}
        return Forwarding(tuple(map(described, args)), keywords, EXTRA in kwargs)

    def passes(self, name: str) -> bool:
        """Whether the forward's argument of this name is passed on under that name."""
        return isinstance(x := self.kwargs.get(name), Argument) and x.name == name

    def filled(self, values: dict[str, Any], extras: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple([values[x.name] if isinstance(x, Argument) else x for x in self.args])
        kwargs = {name: values[x.name] if isinstance(x, Argument) else x for name, x in self.kwargs.items()}
        return args, {**extras, **kwargs} if self.passes_extras else kwargs


@cache
def parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
