"""Finding out what a model's forward does around its head, by running it with a stub for its backbone."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _origins
from rooftile.integrations.transformers import trials
from rooftile.integrations.transformers.logits import USES_LOGITS, HeadCall, Logits
from rooftile.integrations.transformers.rule import Unsuited

_LENGTH, _SPARED = 5, 2


class HeadFindings(NamedTuple):
    #: Whether the model needs the values of its logits. If the trial fails before it can tell, a real call finds out.
    uses_logits: bool
    #: How one position's hidden state may reach the caller other than through its own logits, if it may.
    leak: str | None


def findings(model: Any) -> HeadFindings:
    """Run the model on a stub backbone that returns NaN for all tokens but one.

    That token must still be finite at the head, and no NaN may reach the caller.
    """
    head, call, leaks = model.get_output_embeddings(), _TrialCall(), list[str]()

    replica = _around(model, head, partial(_head_stub, call, leaks), leaks)
    replica.loss_function = lambda *args, **kwargs: trials.sample(1)[0]
    tokens, before = torch.zeros(1, _LENGTH, dtype=torch.int64, device="cpu"), dict(vars(replica))
    arguments = trials.required_arguments(model) | {"input_ids": tokens, "labels": tokens}
    leak: str | None = "we cannot tell what else the model does with its hidden states"
    with suppress(Unsuited):
        output = trials.run(replica.forward, **arguments, **_WITHOUT_ROUTERS if _has_routers(model) else {})
        kept = [x for name, x in vars(replica).items() if x is not before.get(name)]
        leak = "the model uses its hidden states beyond its loss" if _holds_nan((output, kept)) else None
    return HeadFindings(call.needed, leaks[0] if leaks else leak)


def _around(module: Module, head: Module, head_stub: Any, leaks: list[str]) -> Any:
    """Copy the modules that hold the head, with a stub in place of everything else."""
    if module is head:
        stub: Any = trials.Stub(head_stub)
        stub.out_features = getattr(head, "out_features", None)
        return stub
    if head not in module.modules():
        is_model = hasattr(type(module), "loss_function")
        return _Backbone(module) if is_model else trials.Stub(partial(_other_stub, type(module), leaks))
    return trials.replica(module, {name: _around(x, head, head_stub, leaks) for name, x in module.named_children()})


def _head_stub(call: HeadCall, leaks: list[str], hidden: Tensor, *_: Any) -> Logits:
    if hidden.shape[:2] != (1, _LENGTH) or hidden[0, _SPARED].isnan().any():
        leaks.append("the model mixes tokens before its head")
    return Logits(call)


def _other_stub(kind: type[Module], leaks: list[str], x: Any, *_: Any) -> Any:
    if _holds_nan(x) and not _origins.is_library_code(kind.forward):
        leaks.append(f"the model hands its hidden states to {kind.__name__}")
    return x


# The stub backbone has no router logits. A real call that returns them computes its padding anyway.
_WITHOUT_ROUTERS = {"output_router_logits": False}


def _has_routers(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def _holds_nan(tree: Any) -> bool:
    if isinstance(tree, Tensor):
        return bool(tree.isnan().any())
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return any(map(_holds_nan, items))


class _TrialCall(HeadCall):
    def __init__(self) -> None:
        self.needed = False

    def run(self) -> Any:
        self.needed = True
        raise Unsuited(USES_LOGITS)


class _Backbone(Module):
    """A stub for a model inside the model. It has the real one's attributes, and computes nothing."""

    def __init__(self, real: Module) -> None:
        super().__init__()
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.real, name)
        return _Backbone(value) if isinstance(value, Module) else value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _HiddenStates()


class _HiddenStates:
    """A backbone's output, in which every other field is None."""

    def __getitem__(self, index: Any) -> Tensor:
        return trials.sample(1, _LENGTH, 8).where(torch.arange(_LENGTH)[:, None] == _SPARED, torch.nan)

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
