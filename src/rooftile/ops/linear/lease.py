"""Caches an fp32 weight's autocast copy for one optimiser step, during which the weight must not change."""

from typing import Any

import torch
from torch import Tensor

from rooftile.matmul import dense


class Lease:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._cast: Tensor | None = None
        self._cast_of: tuple[Any, ...] = ()
        #: Whether to cache the next cast, and whether the next gradient is the step's last.
        self.keeps = self.ends_with_gradient = False
        self._has_ended = False

    @property
    def held_bytes(self) -> int:
        return 0 if self._cast is None else self._cast.nbytes

    def cast(self, dtype: torch.dtype) -> Tensor:
        weight = self._weight
        source = dtype, weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if self._cast is not None and self._cast_of == source:
            return self._cast
        cast = weight.detach().to(dtype)
        self._cast, self._cast_of = cast if self.keeps else None, source
        return cast

    def differentiable_cast(self, dtype: torch.dtype) -> Tensor:
        cast: Tensor = _Cast.apply(self._weight, self, dtype)
        return cast

    def gradient(self, a: Tensor, b: Tensor) -> Tensor | None:
        """Return `a @ b`, or None if the matmul has added it to the weight's `.grad`."""
        if (total := self._total()) is None:
            return dense.product(a, b, self._weight.dtype)
        dense.add(total, a, b)
        return None

    def drop_cast(self) -> None:
        self.keeps, self._cast = False, None

    def end(self) -> None:
        self._has_ended = True
        self.drop_cast()

    def _total(self) -> Tensor | None:
        if self.ends_with_gradient:
            self.drop_cast()
        total = self._weight.grad
        if self._has_ended or type(total) is not Tensor or total.layout != torch.strided or total.requires_grad:
            return None
        return total if total.is_contiguous() else None


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, lease: Lease, dtype: torch.dtype) -> Tensor:
        ctx.lease = lease
        return lease.cast(dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if (total := ctx.lease._total()) is None:
            return grad.float(), None, None
        total.add_(grad)
        return None, None, None
