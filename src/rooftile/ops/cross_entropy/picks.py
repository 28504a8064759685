"""A few picked classes in each row of logits, which PyTorch handles beside a kernel's pass over whole rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime.library import widen


class Picks(NamedTuple):
    #: (rows, picks). Where a pick is only padding, it repeats one that is not.
    ids: Tensor
    real: Tensor

    def read(self, logits: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
        return transformed(logits.gather(1, self.ids), scale, cap)

    def write(self, gradient: Tensor, values: Tensor) -> None:
        """It replaces what the picked places held."""
        gradient.scatter_(1, self.ids, 0).scatter_add_(1, self.ids, values.where(self.real, 0).to(gradient.dtype))


def picks(ids: Tensor) -> Picks:
    """From classes that differ within each row, and negative numbers for padding."""
    return Picks(ids.where(ids >= 0, ids.amax(1, keepdim=True).clamp_min(0)), ids >= 0)


def transformed(logits: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """Scaled and then softly capped, in at least fp32; and the slope of that."""
    z = widen(logits) * scale
    if cap is None:
        return z, z.new_full((), scale)
    return cap * torch.tanh(z / cap), scale / torch.cosh(z / cap).square()
