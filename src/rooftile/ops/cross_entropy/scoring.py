"""Cross entropy's two passes over some logits, on any back end."""

from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.cross_entropy import launches
from rooftile.ops.cross_entropy import torch as in_pytorch
from rooftile.ops.cross_entropy.rows import Extras, LossRows, LossTargets, allocate_rows
from rooftile.runtime.backends import Backend

_fill_rows = dispatch.CROSS_ENTROPY.filler(launches.forward, in_pytorch.forward)
#: Takes (backend, out, logits, targets, stats, slopes), and writes the gradient to `out`, which may be the logits.
fill_gradient = dispatch.CROSS_ENTROPY.filler(launches.backward, in_pytorch.backward)


def score(backend: Backend, logits: Tensor, targets: LossTargets, extras: Extras) -> LossRows:
    rows = allocate_rows(logits, targets.labels.shape[0], extras)
    _fill_rows(backend, rows, logits, targets)
    return rows
