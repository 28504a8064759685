"""A head and its loss as one autograd Function, which gets the gradients in one of three ways.

"formed": forward computes the gradients while each chunk's logits are in memory, and backward only scales them.
"held": forward keeps the last chunk's logits, and backward recomputes only those of the other chunks.
"recomputed": backward recomputes every chunk's logits.
"""

import inspect
from collections.abc import Callable
from types import GenericAlias
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.head import launches
from rooftile.ops.head.form import Form
from rooftile.ops.head.layer import Layer, Settings
from rooftile.ops.head.loop import HeadPass
from rooftile.ops.head.projection import LayerGradients
from rooftile.ops.head.protocol import ChunkLoss, Upstream
from rooftile.runtime import library, operators, records

L = TypeVar("L", bound=type[ChunkLoss])
Way = Literal["formed", "held", "recomputed"]

_OPERANDS = len(Layer._fields)
_PASSES: dict[type, Callable[..., tuple[Any, LayerGradients]]] = {}
scale_in_place = dispatch.HEAD.filler(launches.scale, launches.scale_in_pytorch)


def chunk_loss(name: str) -> Callable[[L], L]:
    """Return a decorator that registers a `ChunkLoss`'s pass over a head as the operator `rooftile::name`."""

    def decorate(kind: L) -> L:
        def allocate(loss: Any, layer: Layer, form: Form, settings: Settings, _: Any, needs: list[bool]) -> Any:
            return loss.allocate(layer.input, layer.input.shape[0]), tuple(map(library.allocate_if, needs, layer))

        def run(
            loss: Any, layer: Layer, form: Form, settings: Settings, upstream: _MaybeUpstream, needs: list[bool]
        ) -> Any:
            given = None if upstream[0] is None else Upstream(upstream[0], upstream[1])
            return HeadPass(loss, layer, form, settings, needs).run(given)

        rows = inspect.signature(kind.allocate).return_annotation
        run.__annotations__ |= {"loss": kind, "return": GenericAlias(tuple, (rows, LayerGradients))}
        _PASSES[kind] = operators.define(name, allocate)(run)
        return kind

    return decorate


def apply(loss: ChunkLoss, layer: Layer, settings: Settings) -> tuple[Any, ...]:
    """Run the head and the loss, and return `loss.outputs`, differentiable with respect to the layer's operands."""
    needs = library.needs_gradients(*layer)
    outputs: tuple[Any, ...] = _Head.apply(_HeadOperands(loss, loss.form(), settings, needs), *layer)
    return outputs


_MaybeUpstream = tuple[Tensor | None, Tensor | None]


class _HeadOperands(NamedTuple):
    loss: ChunkLoss
    form: Form
    settings: Settings
    needs: list[bool]

    def way(self, layer: Layer) -> Way:
        if not any(self.needs):
            return "recomputed"
        # The weight's gradient is a sum over tokens, so a per-token incoming gradient cannot scale it afterwards.
        # In fp16 it also needs the loss scale: with the mean's divisor it underflows, and without that it overflows.
        must_wait = any(self.needs[1:]) and (self.form.per_token or self.settings.dtype == torch.float16)
        must_wait |= self.form.several
        # In a compiled graph the second output always gets an incoming gradient.
        if not must_wait and not (self.form.differentiable > 1 and torch.compiler.is_compiling()):
            return "formed"
        # A held pass leaves Python objects for backward, so it cannot be traced or offloaded.
        may_hold = library.may_overwrite_saved() and operators.may_skip_dispatcher((layer, self))
        return "held" if may_hold else "recomputed"

    def run(self, layer: Layer, upstream: _MaybeUpstream) -> tuple[Any, LayerGradients]:
        needs = [need and upstream[0] is not None for need in self.needs]
        return _PASSES[type(self.loss)](self.loss, layer, self.form, self.settings, upstream, needs)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _HeadOperands, input: Tensor, *operands: Any) -> tuple[Tensor | None, ...]:
        layer = Layer(input, *operands)
        way, unit, formed, held = call.way(layer), None, None, None
        if way == "formed":
            unit = input.new_ones((), dtype=library.compute_dtype(input.dtype))
            if call.settings.dtype == torch.float16 and call.form.divisor is not None:
                # Cancel the divisor here, so that the input's gradient does not underflow.
                unit = (unit * call.form.divisor).nan_to_num(posinf=1)
            rows, formed = call.run(layer, (unit, None))
        elif way == "held":
            held = HeadPass(call.loss, layer, call.form, call.settings, call.needs)
            rows = held.hold()
        else:
            rows, _ = call.run(layer, (None, None))
        ctx.save_for_backward(*layer, *records.tensors(call))
        ctx.call, ctx.unit, ctx.formed, ctx.held = call, unit, formed, held
        return library.differentiable_first(ctx, call.form.differentiable, call.loss.outputs(rows))

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], *grads: Tensor | None) -> library.Gradients:
        layer, call = Layer(*saved[:_OPERANDS]), records.with_tensors(ctx.call, saved[_OPERANDS:])
        first, second = grads[0], grads[1] if call.form.differentiable > 1 else None
        if first is None:
            if second is None:
                return (None,) * (1 + _OPERANDS)
            first = second.new_zeros(())
        formed, held = ctx.formed, ctx.held
        if not torch.compiler.is_compiling():
            # Backward overwrites these, so a second backward must recompute everything.
            ctx.formed = ctx.held = None
        if formed is not None and second is None:
            return None, *_scaled(formed, first / ctx.unit, call)
        if held is not None:
            return None, *held.release(Upstream(first, second))
        return None, *call.run(layer, (first, second))[1]


def _scaled(formed: LayerGradients, factor: Tensor, call: _HeadOperands) -> library.Gradients:
    """Multiply the gradients by `factor`, in place unless compiling. A per-token factor suits only the input's."""
    if factor.dim():
        factor = factor.where(call.form.kept.flatten(), 0)[:, None]
    if torch.compiler.is_compiling():
        return tuple([None if g is None else (g.to(factor.dtype) * factor).to(g.dtype) for g in formed])
    for gradient in records.tensors(formed):
        if factor.dim():
            gradient.mul_(factor)
        else:
            scale_in_place(call.settings.backend, gradient, factor)
    return formed
