"""Tensors that are kept for backward without autograd's knowledge."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Handle(Protocol):
    def get(self) -> Tensor: ...


#: A function that stores a tensor for backward, and returns a handle to it.
Hold = Callable[[Tensor], Handle]


class Held:
    """A tensor kept for backward, which raises as autograd would if it has been modified in place.

    The tensor is detached, because a graph that was held here could never be freed.
    """

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._version = x if x.grad_fn is None else x.detach(), x._version

    @property
    def is_intact(self) -> bool:
        return self._tensor._version == self._version

    def get(self) -> Tensor:
        if not self.is_intact:
            shape = tuple(self._tensor.shape)
            raise RuntimeError(
                f"a tensor of shape {shape} that backward needs has been modified by an inplace operation"
            )
        return self._tensor
