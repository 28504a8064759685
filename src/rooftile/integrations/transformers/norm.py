"""RMS norms. One is patched only if its own forward equals a form of `rms_norm`."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from rooftile.integrations import _compat
from rooftile.integrations.transformers import trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.deferred import Deferred, computed
from rooftile.integrations.transformers.forwards import Patch
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.norm import reference
from rooftile.ops.norm.op import add_rms_norm, rms_norm, rms_norm_and_input
from rooftile.ops.rope.launches import Norm


class NormPatch(Patch):
    def __init__(self, module: Module, eps_name: str, offset: float, casting: str) -> None:
        super().__init__()
        self.eps_name, self.offset, self.casting = eps_name, offset, casting
        self.note = f"rms_norm, {casting} casting" + (", offset 1" if offset else "")
        self.assumptions = Assumptions(module, ignoring=[eps_name])
        #: While RoPE's patch has set this, the norm of some heads is a stand-in.
        self.deferring = False

    def obstacle(self, module: Any) -> str | None:
        return self.assumptions.broken(module)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        if not self.applies(module):
            if isinstance(x, Stream):
                x.activity.fell_back("one of its norms is not fused")
                x = x.compute()
            return self.original(module)(x)
        self.activity.ran("rms_norm")
        weight, eps = module.weight, getattr(module, self.eps_name)
        if self.deferring and type(x) is Tensor and type(weight) is Parameter and x.shape[3:] == weight.shape:
            return Normed(x, weight, Norm(eps, self.offset, self.casting))
        norm = Stream.normalize if isinstance(x, Stream) else rms_norm
        return norm(x, weight, eps, offset=self.offset, casting=self.casting)


class Normed(Deferred):
    """The RMS norm of q or k, which waits for RoPE's kernel to do it."""

    def __init__(self, input: Tensor, weight: Tensor, norm: Norm) -> None:
        self.input, self.weight, self.norm, self.shape = input, weight, norm, input.shape
        self._value: Tensor | None = None

    @property
    def is_pending(self) -> bool:
        """Once it has been computed, it may also have been changed."""
        return self._value is None

    def compute(self) -> Tensor:
        if self._value is None:
            self._value = rms_norm(self.input, self.weight, **self.norm._asdict())
        return self._value

    def transpose(self, first: int, second: int) -> Any:
        if self.is_pending and {first, second} == {1, 2}:
            return Normed(self.input.transpose(1, 2), self.weight, self.norm)
        return self.compute().transpose(first, second)


class Stream(Deferred):
    """A layer's hidden states, `base + branch`. The addition waits for a norm, whose kernel can do it for free."""

    def __init__(self, activity: Activity, base: Tensor, branch: Tensor | None = None) -> None:
        self.activity, self.base, self.branch = activity, base, branch

    def compute(self) -> Tensor:
        if self.branch is not None:
            self.base, self.branch = self.base + self.branch, None
        return self.base

    def normalize(self, *args: Any, **options: Any) -> Tensor:
        """The norm's second output becomes the base, so that its backward kernel also adds the base's gradient."""
        base, branch = self.base, self.branch
        if branch is not None:
            if branch.shape == base.shape and torch.result_type(base, branch) == base.dtype:
                self.activity.ran("add_rms_norm")
                (normed, self.base), self.branch = add_rms_norm(base, branch, *args, **options), None
                return normed
            self.activity.fell_back("a branch has another shape or a wider dtype than the hidden states")
        normed, self.base = rms_norm_and_input(self.compute(), *args, **options)
        return normed

    def __add__(self, other: Any) -> Any:
        if type(other) is not Tensor:
            return self.compute() + computed(other)
        return type(self)(self.activity, self.compute(), other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This is how `branch + stream` arrives.
        if function is Tensor.add and len(args) == 2 and type(args[0]) is Tensor and not kwargs:
            return args[1] + args[0]
        return super().__torch_function__(function, types, args, kwargs)


def _match(module: Module) -> bool:
    return "Norm" in type(module).__name__ and not _compat.children(module)


def _probe(module: Module, request: Request) -> NormPatch:
    trials.require_own_forward(module, arguments=1)
    eps_name = next((name for name in ("variance_epsilon", "eps") if type(getattr(module, name, None)) is float), None)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    weight = _compat.parameters(module).get("weight")
    if eps_name is None or weight is None or weight.dim() != 1 or len(tensors) != 1:
        raise Unsuited("it is not an RMS norm with one weight and an eps")
    x, w, eps = trials.rows_of_every_scale(len(weight)), trials.sample(len(weight)), getattr(module, eps_name)
    cases = [(x.to(a), w.to(b)) for a, b in itertools.product([torch.float32, torch.bfloat16], repeat=2)]
    found = [trials.run(trials.replica(module, {"weight": w}).forward, x) for x, w in cases]
    for offset, casting in itertools.product([0.0, 1.0], ["llama", "gemma"]):
        expected = (reference.rms_norm(x, w, eps, offset=offset, casting=casting) for x, w in cases)
        if all(map(trials.agrees, found, expected)):
            return NormPatch(module, eps_name, offset, casting)
    raise Unsuited("its results differ from every form of rms_norm")


RULE = Rule("norm", _match, _probe)
