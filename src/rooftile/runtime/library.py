"""How ops fit into PyTorch: their outputs, backward passes and dtypes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Gradients = tuple[Tensor | None, ...]


def allocate_if(needed: bool, like: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    """Allocate a tensor of `like`'s shape, or return None if it is not needed.

    A kernel that gets None for an output is compiled without the code that fills it.
    """
    return like.new_empty(like.shape, dtype=dtype) if needed and like is not None else None


def allocate_heads(like: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a (batch, heads, length, channels) tensor with the same memory order as `like`.

    Most models store length before heads. Keeping that order saves attention and its projections a copy.
    """
    _, heads, length, channels = shape = *like.shape[:3], like.shape[3] if channels is None else channels
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided(shape, (length * heads * channels, channels, heads * channels, 1), dtype=dtype)
    return like.new_empty(shape, dtype=dtype)


def reshape_unshared(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a contiguous tensor that nothing else holds, so that autograd does not take the result for a view.

    FSDP2 loses its hook on a layer's output if that is a view and the model changes it in place.
    """
    reshaped: Tensor = torch.ops.aten._unsafe_view.default(x, shape)
    return reshaped


def needs_gradients(*tensors: Tensor | None) -> list[bool]:
    """Return whether each tensor needs a gradient. Unlike `ctx.needs_input_grad`, all are False under `no_grad`."""
    return [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]


def gradient_dtypes(*tensors: Tensor | None) -> list[torch.dtype | None]:
    """Return each tensor's dtype, or None for a tensor that needs no gradient."""
    return [x.dtype if x is not None and needs_gradients(x)[0] else None for x in tensors]


def differentiable_first(ctx: Any, count: int, outputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Mark all but the first `count` outputs of an autograd Function as non-differentiable, and return them all.

    In eager mode, backward then gets None instead of zeros for an unused output.
    """
    ctx.mark_non_differentiable(*[x for x in outputs[count:] if x is not None])
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
    return outputs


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


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)` in a way that is safe for the output of an autograd Function's forward.

    Under PyTorch 2.11's compiler, an output gets a gradient of zero if the last call on it returned its own argument.
    So a forward must not end with a needless `to` or `contiguous`, or with a call that works in place.
    """
    return x if x.dtype == dtype else x.to(dtype)


def widen(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would give `x` as a matmul's operand."""
    kind, dtype = "cuda" if x.is_cuda else x.device.type, x.dtype
    enabled = dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else dtype


def norm_dtype(x: Tensor) -> torch.dtype:
    """Return the output dtype of PyTorch's softmax, layer norm and group norm. Autocast widens it except on the CPU."""
    widened = not x.is_cpu and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return compute_dtype(x.dtype) if widened else x.dtype


def autocast(x: Tensor) -> Tensor:
    return cast(x, autocast_dtype(x))


def may_overwrite_saved() -> bool:
    """Whether a saved tensor may be overwritten, because its version counter would catch a later use.

    Compiled graphs and saved-tensor hooks bypass version counters.
    """
    return not torch.compiler.is_compiling() and saved_tensor_hooks() is None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the active pack and unpack hooks for saved tensors, or None if there are none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
