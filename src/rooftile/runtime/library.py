"""How ops join PyTorch: registration, backward passes, result records and dtypes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rooftile.runtime import backends, replay
from rooftile.runtime.devices import profile_for

T = TypeVar("T")
Gradients = tuple[Tensor | None, ...]

# The low-level API costs 5 us a call, where `custom_op` with `register_autograd` costs 36.
_LIBRARY = torch.library.Library("rooftile", "DEF")


def register(name: str, allocate: Callable[..., Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Make a function the operator `rooftile::name`. It must not write or return an argument.

    `allocate` takes the same arguments and returns the unfilled outputs, which is all that tracing needs.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"rooftile::{name}", allocate, lib=_LIBRARY)
        return cast(Callable[..., T], getattr(torch.ops.rooftile, name).default)

    return decorate


def replayable(name: str, allocate: Callable[..., Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`register`, for a function whose eager calls may be replayed."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        operator = register(name, allocate)(function)

        def call(*args: Any) -> T:
            outputs: T = operator(*args) if torch.compiler.is_compiling() else replay.call(function, operator, args)
            return outputs

        return call

    return decorate


def kernel(package: str | None) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Make an allocator `_name(backend, *args)` an operator, which has the back end's `name(*args, *outputs)` fill
    what it allocates.
    """

    def decorate(allocate: Callable[..., T]) -> Callable[..., T]:
        name = allocate.__name__.removeprefix("_")

        @functools.wraps(allocate)
        def run(backend: str, *args: Any) -> T:
            outputs = allocate(backend, *args)
            fill = getattr(backends.load(package, backend), name)
            with widened(args, outputs if isinstance(outputs, tuple) else [outputs]) as operands:
                fill(*operands)
            return outputs

        return replayable(name, allocate)(run)

    return decorate


@contextmanager
def widened(inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The inputs and then the outputs, as kernels get them: fp32 in place of bf16, where the profile asks for that."""
    if not profile_for(outputs[0].device).widen_bf16:
        yield [*inputs, *outputs]
        return
    wide = [x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x for x in (*inputs, *outputs)]
    yield wide
    for output, result in zip(outputs, wide[len(inputs) :], strict=True):
        if result is not output:
            output.copy_(result)


def allocate_if(needed: bool, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An operator cannot return None, so an empty tensor stands for an output that is not needed."""
    return like.new_empty(like.shape if needed else 0, dtype=dtype)


def allocate_heads(needed: bool, like: Tensor) -> Tensor:
    """Models hold heads transposed in memory. Keeping that order saves attention and its projections a copy."""
    _, heads, length, channels = like.shape
    if needed and like.stride(1) < like.stride(2):
        return like.new_empty_strided(like.shape, (length * heads * channels, channels, heads * channels, 1))
    return allocate_if(needed, like)


def only_needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    return tuple([gradient if need else None for gradient, need in zip(gradients, needs, strict=True)])


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Adapt `backward(ctx, saved_tensors, *upstream)` to autograd, and make differentiating its results raise.

    PyTorch's `once_differentiable` raises only if the upstream gradient has a graph, and else drops the term silently.
    """

    def wrapper(ctx: Any, *upstream: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return backward(ctx, saved, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, saved, *upstream)
        sources = [t for t in (*saved, *upstream) if t is not None and t.requires_grad]
        sources.append(torch.empty(0, requires_grad=True))
        return tuple(None if g is None else _Final.apply(g, *sources) for g in gradients)

    return wrapper


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError("double backward through a rooftile kernel is unsupported")


def record(cls: type[T]) -> type[T]:
    """Make a dataclass of results a pytree, so that compiled and exported functions can return it."""
    torch.export.register_dataclass(cls, serialized_type_name=f"rooftile.{cls.__name__}")
    return cls


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def autocast_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of a matmul's operand."""
    kind = x.device.type
    enabled = x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else x.dtype


def autocast(x: Tensor) -> Tensor:
    return x.to(autocast_dtype(x))


def may_hold_state(*tensors: Tensor | None) -> bool:
    """Whether forward may bypass its operator and leave Python objects for backward: nothing traces or offloads it."""
    if not may_overwrite_saved() or torch._C._len_torch_dispatch_stack():
        return False
    return all(x is None or (type(x) in replay.TENSORS and not x.is_meta and not x.is_neg()) for x in tensors)


def may_overwrite_saved() -> bool:
    """Whether version counters protect saved tensors here. Compiled graphs and saved-tensor hooks bypass them."""
    return not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
