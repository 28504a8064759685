"""RoPE. Attention calls it as a global function, so the instance gets its class's own code with other globals."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.forwards import Unsuited, agrees, install, require_own_forward, run_copy, sample
from rooftile.ops.rope import reference
from rooftile.ops.rope.op import rope

_NAME = "apply_rotary_pos_emb"


def is_attention(module: Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and any("rotary" in name and name.startswith("apply") for name in code.co_names)


def patch_attention(model: Module, module: Module) -> str:
    require_own_forward(module)
    forward = inspect.unwrap(type(module).forward)
    if _NAME not in forward.__code__.co_names or _NAME not in forward.__globals__:
        raise Unsuited(f"it does not call {_NAME}")
    q, k, angles = sample(2, 3, 5, 8), sample(2, 1, 5, 8), sample(2, 5, 4).repeat(1, 1, 2)
    try:
        found = forward.__globals__[_NAME](q, k, angles.cos(), angles.sin())
    except Exception:
        found = None, None
    if not all(map(agrees, found, reference.rope(q, k, angles.cos(), angles.sin()))):
        raise Unsuited("its rotation is not rotate-half")
    sources = [m for m in model.modules() if "Rotary" in type(m).__name__ and type(m).__module__ == forward.__module__]
    if not sources or not all(map(_has_equal_halves, sources)):
        raise Unsuited("its tables are not known to have two equal halves")
    install(module, attention_forward, _Rebound(type(module)))
    return "rope"


def attention_forward(module: Module, rebound: "_Rebound", *args: Any, **kwargs: Any) -> Any:
    return (rebound.forward if module.training else type(module).forward)(module, *args, **kwargs)


def _has_equal_halves(source: Any) -> bool:
    inputs = sample(1, 5, 8), torch.arange(5, device="cpu")[None]
    by_layer = "layer_type" in inspect.signature(source.forward).parameters
    for kind in [(kind,) for kind in set(source.config.layer_types)] if by_layer else [()]:
        tables = run_copy(source, *inputs, *kind)
        if not isinstance(tables, tuple) or not all(not x.is_meta and torch.equal(*x.chunk(2, -1)) for x in tables):
            return False
    return True


def _rotate(original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        q, k, cos, _ = args
        fits = q.dim() == 4 and cos.dim() == 3 and cos.shape[1:] == q.shape[2:] == k.shape[2:]
        if fits and not cos.requires_grad:
            return rope(*args)
    return original(*args, **kwargs)


class _Rebound:
    """A class's forward, calling our RoPE. It pickles as the class."""

    def __init__(self, owner: type[Module]) -> None:
        self._owner, self.forward = owner, forwards.under_decorators(owner.forward, _rebind)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebound, (self._owner,)


def _rebind(function: Any) -> Any:
    # Given a module's name, torch.compile would look globals up there.
    scope = {name: x for name, x in function.__globals__.items() if name != "__name__"}
    return forwards.rebuilt(function, scope | {_NAME: partial(_rotate, scope[_NAME])}, function.__closure__)
