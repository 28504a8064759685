"""Finding out, by running a decoder layer on stubs, how its norms, its two branches and its additions are wired."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import norm, trials
from rooftile.integrations.transformers.calls import Forwarding, Signature
from rooftile.integrations.transformers.rule import Request, Unsuited
from rooftile.layer.engine import Context, run_layer
from rooftile.layer.spec import Branch, Injection, LayerSpec

#: In a `Forwarding`, the name of the branch's input.
INPUT = "input of the branch"
#: The expected names of an `Injection`'s children, of its argument and of the layer's scale. The trial checks them.
INJECTION = "per_layer_input_gate", "act_fn", "per_layer_projection", "post_per_layer_input_norm"
INJECTED, SCALE = "per_layer_input", "layer_scalar"


class BranchWiring(NamedTuple):
    """A `Branch`, with the names of the layer's children in place of its pieces."""

    before: str | None
    body: str
    after: tuple[str, ...]
    scale: float
    call: Forwarding


Wiring = tuple[BranchWiring, BranchWiring]


class _Conditions(NamedTuple):
    #: Whether each branch returns its output as the first of a pair.
    pairs: tuple[bool, ...]
    dtype: torch.dtype = torch.float32
    #: The dtype that the branches return. A cast shows only where it differs from the one that it casts to.
    returned: torch.dtype = torch.float32
    training: bool = True


class _ChildCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    input: Tensor
    output: Tensor


def wiring_of(layer: Module, request: Request) -> Wiring:
    if request.shapes_of(layer) or _modules.buffers(layer).keys() - {SCALE}:
        raise Unsuited("it has tensors of its own")
    for pairs in itertools.product([True, False], repeat=2):
        checks = [_Conditions(pairs, *x) for x in _CHECKS]
        with suppress(Unsuited):
            runs = [_LayerRun(layer, conditions) for conditions in checks]
            for wiring in runs[0].candidates([x for x in vars(layer).values() if type(x) is float]):
                if all(run.agrees(wiring) for run in runs):
                    return wiring
    raise Unsuited("it is not two branches, each with its norms, that are added to its hidden states in turn")


def has_injection(layer: Module) -> bool:
    return _modules.children(layer).keys() >= {*INJECTION}


_CHECKS = (), (torch.bfloat16, torch.bfloat16, False), (torch.bfloat16, torch.float32)


class _Children:
    """Gives each of a layer's children a distinct stub function, and records their calls."""

    def __init__(self, layer: Module, conditions: _Conditions) -> None:
        self.names = [x for x in _modules.children(layer) if not (x in INJECTION and has_injection(layer))]
        self.conditions, self.calls = conditions, list[_ChildCall]()
        #: The children that a branch may have before or after its body.
        self.steps = {name for name, x in layer.named_children() if norm.is_norm(x) or isinstance(x, torch.nn.Dropout)}

    def function(self, name: str, x: Tensor) -> Tensor:
        output = (x + self.names.index(name)).cos() * (x + 2)
        return output if name in self.steps else output.to(self.conditions.returned)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        x = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        self.calls.append(_ChildCall(name, args, kwargs, x, output := self.function(name, x)))
        if name in self.steps:
            return output if len(args) + len(kwargs) == 1 else None
        bodies = sum(call.name not in self.steps for call in self.calls)
        return (output, object()) if self.conditions.pairs[bodies - 1] else output


class _LayerRun:
    """One run of the layer's own code, with the stubs of `_Children` as its children."""

    def __init__(self, layer: Module, conditions: _Conditions) -> None:
        self._children = children = _Children(layer, conditions)
        self._hidden = trials.rows_of_every_scale(8).expand(3, 5, 8).to(conditions.dtype)
        stubs = {name: trials.Stub(partial(children.call, name), with_keywords=True) for name in children.names}
        pieces = [trials.Stub(lambda x, i=i: (x + i).sin()) for i in range(len(INJECTION) * has_injection(layer))]
        self._injection, self._injected = Injection(*pieces) if pieces else None, trials.sample(3, 5, 8)
        self._scale = trials.sample(1) if SCALE in _modules.buffers(layer) else None
        others: dict[str, Any] = {} if self._scale is None else {SCALE: self._scale}
        replica = trials.replica(layer, stubs | dict(zip(INJECTION, pieces, strict=False)) | others)
        signature = Signature(layer)
        replica.training, keywords = conditions.training, signature.placeholders(signature.names)
        keywords |= {INJECTED: self._injected} if pieces else {}
        self._results = trials.differentiate(partial(type(layer).forward, replica, **keywords), self._hidden)

    def candidates(self, numbers: list[float]) -> Iterator[Wiring]:
        """Yield the wirings that fit the recorded calls. Any of the layer's float attributes may scale the branches."""
        calls, steps = self._children.calls, self._children.steps
        bodies, others = [x for x in calls if x.name not in steps], [x for x in calls if x.name in steps]
        # A child that never ran stands for a path that has not been tried.
        if len(bodies) == 2 and sorted(call.name for call in calls) == sorted(self._children.names):
            for scale in 1.0, *numbers:
                yield _branch(bodies[0], others, scale), _branch(bodies[1], others, scale)

    def agrees(self, wiring: Wiring) -> bool:
        """Whether the engine gives the layer's own output and gradient."""

        def piece(name: str | None) -> Any:
            return name and partial(self._children.function, name)

        first, second = (Branch(piece(x.before), piece(x.body), tuple(map(piece, x.after)), x.scale) for x in wiring)
        spec, context = LayerSpec(first, second, self._injection, self._scale), Context(injected=self._injected)
        output, gradient = trials.differentiate(partial(run_layer, spec, context), self._hidden)
        # In bf16 the gradients differ by the order of their sums.
        exact = self._hidden.itemsize == 4
        return trials.agrees(self._results[0], output) and (not exact or trials.agrees(self._results[1], gradient))


def _branch(body: _ChildCall, steps: list[_ChildCall], scale: float) -> BranchWiring:
    before, after, last = next((x.name for x in steps if x.output is body.input), None), [], body
    while following := [x for x in steps if x.input is last.output]:
        after.append((last := following[0]).name)
    call = Forwarding.seen(body.args, body.kwargs, {INPUT: body.input})
    return BranchWiring(before, body.name, tuple(after), scale, call)
