"""State that lasts for one optimiser step: the cached casts of the weights, and a bound on the head's workspace.

Each weight has a `Lease`, which caches its autocast copy and lets matmuls add their gradients straight to `.grad`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rooftile.layer.keeping import Level
from rooftile.layer.mlp import Mlp
from rooftile.layer.recurrent.mixers import Mixer
from rooftile.layer.spec import Attention, Branch, LayerSpec
from rooftile.ops.linear.lease import Lease
from rooftile.ops.linear.projection import Projection
from rooftile.runtime import library


class Step:
    def __init__(self, weights: Iterable[Tensor], head_bytes: int | None) -> None:
        """`weights` must be fp32. Until `end`, nothing may change them or read their gradients."""
        self._leases = {id(x): Lease(x) for x in weights}
        #: The most bytes that a fused head's workspace may take, if memory is short. The bound is fixed for the step,
        #: because all its heads must split their tokens into the same chunks.
        self.head_bytes = head_bytes
        self._has_room, self._is_one_call = True, False

    @property
    def held_bytes(self) -> int:
        return sum(x.held_bytes for x in self._leases.values())

    @contextmanager
    def running(self, is_first: bool, is_last: bool) -> Iterator[None]:
        """Make this the current step while one micro-batch runs."""
        self._is_one_call, token = is_first and is_last, _STEP.set(self)
        for lease in self._leases.values() if is_last else ():
            lease.ends_with_gradient = True
        try:
            yield
        finally:
            _STEP.reset(token)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Make this the current step for calls that need no gradients, and cache every cast until the block ends."""
        for lease in self._leases.values():
            lease.keeps = True
        try:
            with self.running(False, False):
                yield
        finally:
            self.end()

    def end(self) -> None:
        for lease in self._leases.values():
            lease.end()

    def lend(self, spec: LayerSpec, like: Tensor, level: Level | None) -> LayerSpec:
        """Return the spec with a `Lease` on each projection. Casts are cached only if the layer recomputes nothing."""
        if not self._leases or library.autocast_dtype(like).itemsize != 2:
            return spec
        keeps = level in (None, "all")
        self._has_room &= keeps

        def lent(x: Any) -> Any:
            if not isinstance(x, Projection) or x.recipe is not None or (lease := self._lease(x.weight, keeps)) is None:
                return x
            return Projection(*x[:-1], lease)

        def branch(x: Branch) -> Branch:
            if isinstance(body := x.body, Attention):
                body = Attention(tuple(map(lent, body.qkv)), lent(body.output), *body[2:])
            elif isinstance(body, Mixer):
                body = body._replace(inputs=tuple(map(lent, body.inputs)), output=lent(body.output))
            elif isinstance(body, Mlp):
                body = Mlp(tuple(map(lent, body.layers)), *body[1:])
            return Branch(x.before, body, x.after, x.scale)

        return LayerSpec(branch(spec.mixer), branch(spec.feed_forward), spec.injection, spec.scale)

    def head_weight(self, weight: Tensor) -> Tensor:
        """Return the head's cached cast if that is worth keeping, and otherwise the weight itself."""
        dtype, used_once = library.autocast_dtype(weight), self._is_one_call and weight.requires_grad
        lease = None if dtype == weight.dtype or used_once else self._lease(weight, self._has_room)
        return lease.differentiable_cast(dtype) if lease and lease.keeps else weight

    def _lease(self, weight: Tensor, keeps: bool) -> Lease | None:
        """Return the weight's lease, after telling it whether to cache its cast.

        A call under `no_grad` has no memory plan, so it leaves that setting as it is.
        """
        lease = self._leases.get(id(weight))
        if lease is not None and torch.is_grad_enabled():
            lease.keeps = keeps
            if not keeps:
                lease.drop_cast()
        return lease


_STEP: ContextVar[Step | None] = ContextVar("step", default=None)


def current() -> Step | None:
    return None if torch.compiler.is_compiling() else _STEP.get()


def head_operands(weight: Tensor) -> tuple[Tensor, int | None]:
    """Return the weight that a fused head should take, and a bound for its workspace if it needs one."""
    return (weight, None) if (step := current()) is None else (step.head_weight(weight), step.head_bytes)
