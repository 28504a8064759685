"""A few picked classes in each row of logits, which PyTorch handles beside a kernel's pass over whole rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime.library import widen


class Picks(NamedTuple):
    #: The picked classes, as (rows, picks). Where `real` is False, an entry is padding and repeats a real pick.
    ids: Tensor
    real: Tensor

    def read(self, logits: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
        return transformed(logits.gather(1, self.ids), scale, cap)

    def write(self, gradient: Tensor, values: Tensor) -> None:
        """Overwrite the gradient's picked entries with `values`."""
        gradient.scatter_(1, self.ids, 0).scatter_add_(1, self.ids, values.where(self.real, 0).to(gradient.dtype))


def picks(ids: Tensor) -> Picks:
    """Build `Picks` from class ids that are distinct within each row. A negative id is padding."""
    return Picks(ids.where(ids >= 0, ids.amax(1, keepdim=True).clamp_min(0)), ids >= 0)


def transformed(logits: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """Return the scaled and soft-capped logits in at least fp32, and their derivative with respect to the logits."""
    z = widen(logits) * scale
    if cap is None:
        return z, z.new_full((), scale)
    return cap * torch.tanh(z / cap), scale / torch.cosh(z / cap).square()
