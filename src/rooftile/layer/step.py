"""What a trainer's running optimiser step allows the layers and the head: their weights' leases, and a workspace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rooftile.layer.keeping import Level
from rooftile.layer.mlp import Mlp
from rooftile.layer.spec import Attention, Branch, LayerSpec
from rooftile.ops.linear.lease import Lease
from rooftile.ops.linear.projection import Projection
from rooftile.runtime import library


class Step:
    def __init__(self, weights: Iterable[Tensor], head_bytes: int | None) -> None:
        """`weights` are fp32, stay as they are until `end`, and have gradients that nobody reads before then."""
        self._leases = {id(x): Lease(x) for x in weights}
        #: The most that a head's workspace may take, if memory is short. All of a step's heads must cut alike.
        self.head_bytes = head_bytes
        self._has_room, self._is_one_call = True, False

    @property
    def held_bytes(self) -> int:
        return sum(x.held_bytes for x in self._leases.values())

    @contextmanager
    def running(self, is_first: bool, is_last: bool) -> Iterator[None]:
        """Around one micro-batch."""
        self._is_one_call, token = is_first and is_last, _STEP.set(self)
        for lease in self._leases.values() if is_last else ():
            lease.ends_with_gradient = True
        try:
            yield
        finally:
            _STEP.reset(token)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Around calls that need no gradients, and that keep every cast until the block ends."""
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
        """Give the layer's projections their leases. Only a layer that recomputes nothing keeps its casts."""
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
            elif isinstance(body, Mlp):
                body = Mlp(tuple(map(lent, body.layers)), *body[1:])
            return Branch(x.before, body, x.after, x.scale)

        return LayerSpec(branch(spec.mixer), branch(spec.feed_forward), spec.injection, spec.scale)

    def head_weight(self, weight: Tensor) -> Tensor:
        """Return the head's weight, or else its cast if that is worth keeping."""
        dtype, used_once = library.autocast_dtype(weight), self._is_one_call and weight.requires_grad
        lease = None if dtype == weight.dtype or used_once else self._lease(weight, self._has_room)
        return lease.differentiable_cast(dtype) if lease and lease.keeps else weight

    def _lease(self, weight: Tensor, keeps: bool) -> Lease | None:
        """A call under `no_grad` has no plan, so it leaves the lease as it is."""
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
