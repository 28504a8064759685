"""A model's output when its logits were skipped.

`output.logits` is None. But transformers drops a None from an output's items, so `output[1]` would be the cache, and
Trainer would take whatever is left for the predictions. A placeholder keeps the logits' place among the items.
"""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from rooftile.integrations.compat import _torch
from rooftile.integrations.transformers.logits import Logits

_MESSAGE = (
    "rooftile skipped these logits, which the fused loss does not need. To get them, call the model with "
    "skip_logits=False, or patch it without skip_eval_logits (for evaluation) or with head=False (for training)"
)
_MOVERS = "torch", "transformers", "accelerate", "deepspeed", "copy"
_SUBCLASSES: dict[type, type] = {}


def without_stand_ins(output: Any) -> Any:
    """Return the model's output with each `Logits` replaced by the real tensor, or marked as skipped."""
    if isinstance(output, tuple):
        return tuple([x.returned() if isinstance(x, Logits) else x for x in output])
    fields = {name: x.returned() if isinstance(x, Logits) else x for name, x in output.items()}
    if "logits" in fields and fields["logits"] is None:
        return _output_without_logits(type(output), fields | {"logits": SkippedLogits()})
    return type(output)(**fields)


class SkippedLogits(tuple[()]):
    """A placeholder that raises on any use. To library code that moves or gathers tensors, it is an empty tuple."""

    def __new__(cls, items: Any = ()) -> "SkippedLogits":
        # Such code passes a generator, from which PyTorch 2.11's compiler cannot build a subclass of tuple.
        return tuple.__new__(cls, ())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MESSAGE)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_MESSAGE)

    def __iter__(self) -> Iterator[Any]:
        return iter(range(_length()))

    def __len__(self) -> int:
        return _length()

    __contains__ = __getitem__ = __array__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_MESSAGE)

    def __repr__(self) -> str:
        return "<skipped: pass skip_logits=False>"


def _length() -> int:
    if torch.compiler.is_compiling() or sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _MOVERS:
        return 0
    raise TypeError(_MESSAGE)


def _output_without_logits(base: type, fields: dict[str, Any]) -> Any:
    _define_subclass(base)
    return _SUBCLASSES[base](**fields)


@_torch.run_while_tracing
def _define_subclass(base: Any) -> None:
    """Define the subclass of an output class that hides skipped logits.

    Changing the instance would not do, because accelerate, DDP and FSDP rebuild an output from its class and its items.
    """
    if base in _SUBCLASSES:
        return

    class Output(base):  # type: ignore[misc]
        logits: Any

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.logits is None:
                # `dataclasses.replace` has copied the attribute, and not the item.
                self.logits = SkippedLogits()
                for field in dataclasses.fields(self):
                    if field.name in self.keys():
                        self.move_to_end(field.name)
            if isinstance(self.logits, SkippedLogits):
                self.logits = None

        def __setitem__(self, key: str, value: Any) -> None:
            # ZeRO-3 assigns each item again, which would set the attribute too.
            super().__setitem__(key, value)
            if isinstance(value, SkippedLogits):
                self.logits = None

        def get(self, key: str, default: Any = None) -> Any:
            value = super().get(key, default)
            return default if isinstance(value, SkippedLogits) else value

        def __contains__(self, key: str) -> bool:
            return self.get(key) is not None

        def __reduce__(self) -> tuple[Any, ...]:
            return _output_without_logits, (base, dict(self))

    Output.__name__ = Output.__qualname__ = base.__name__
    _SUBCLASSES[base] = Output
