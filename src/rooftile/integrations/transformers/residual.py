"""Residual adds, done by the norms' kernels. A decoder layer runs its own code on a stand-in for its hidden states.
That puts each addition off until a norm asks for the sum, and never leaves the layer or reaches another module.
"""

import inspect
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.deferred import Deferred, computed
from rooftile.integrations.transformers.forwards import Unsuited
from rooftile.integrations.transformers.layers import Stream, norm_forward


def is_layer(module: Module) -> bool:
    return type(module).__name__.endswith("DecoderLayer")


def patch_layer(layer: Any) -> str:
    forwards.require_own_forward(layer)
    parameters = list(inspect.signature(layer.forward).parameters.values())[1:]
    others = [None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    # A batch of two also unpacks like the pair that attention returns.
    x = forwards.sample(2, 5, 8)
    stubs = {name: _Stub(forwards.installed(child) is norm_forward) for name, child in layer.named_children()}
    expected, found = (
        forwards.run_copy(layer, x.clone(), *others, forward=forward, **stubs)
        for forward in (None, _streaming(type(layer).forward, _Strict))
    )
    takers = [name for name, stub in stubs.items() if stub.took]
    if not takers or not all(stubs[name].is_norm for name in takers):
        raise Unsuited("its residual goes to a module that is not a patched norm")
    # A child that never ran stands for a path that has not been tried.
    if not all(stub.ran for stub in stubs.values()) or not forwards.agrees(found, expected):
        raise Unsuited("it is not a chain of norms, branches and additions")
    forwards.install(layer, layer_forward, takers)
    return "add_rms_norm"


def layer_forward(layer: Any, norms: list[str], *args: Any, **kwargs: Any) -> Any:
    fused = layer.training and not torch.compiler.is_compiling() and args and type(args[0]) is Tensor
    # Checked on each call, since adapters replace norms, and hooks would see the stand-in.
    if fused and all(forwards.runs_only(getattr(layer, name), norm_forward) for name in norms):
        return _streaming(type(layer).forward, Stream)(layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _streaming(decorated: Any, kind: type[Stream]) -> Any:
    """Decorators get real tensors: one that checkpoints would cut a stand-in off from the graph."""

    def stream(forward: Any) -> Any:
        return wraps(forward)(lambda layer, x, *args, **kwargs: computed(forward(layer, kind(x), *args, **kwargs)))

    return forwards.under_decorators(decorated, stream)


class _Strict(Stream):
    """For the trial, which fails at `+=`, and at a tensor's attributes and functions."""

    def __add__(self, other: Any) -> "_Strict":
        return _Strict(self.compute(), other)

    def __iadd__(self, other: Any) -> "_Strict":
        raise TypeError

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError


class _Stub(Module):
    """In place of a layer's child. It notes whether it was given the stand-in."""

    def __init__(self, is_norm: bool) -> None:
        super().__init__()
        self.is_norm, self.ran, self.took = is_norm, False, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        operands = *args, *kwargs.values()
        self.ran, self.took = True, self.took or any(isinstance(x, Deferred) for x in operands)
        return computed(operands[0]).cos()
