"""Builds the table that describes documents that continue one another, without waiting for the device."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import checks, operators


class ForestColumn(IntEnum):
    """The table's columns. Each document has a row."""

    #: PARENT is the document that this one continues, or -1. DEPTH counts its ancestors, and OFFSET their tokens.
    PARENT = 0
    DEPTH = 1
    OFFSET = 2
    #: In depth-first order, the document and its descendants have the ranks from RANK up to END.
    RANK = 3
    END = 4
    #: The document whose rank is this row's number.
    RANKED = 5


def from_parents(parents: Tensor, bounds: Tensor) -> Tensor:
    """Build the table for a `Reach` with these bounds. `parents` omits the first and last documents of `bounds`."""
    valid = (parents >= -1) & (parents < torch.arange(parents.shape[0], device=parents.device))
    checks.require_when_run(valid, ValueError, "each of parents must be -1 or the index of an earlier document")
    # A kernel may start before the asynchronous assert fires, so invalid values are also replaced with safe ones.
    return _table(F.pad((parents + 1).where(valid & (parents >= 0), -1), (1, 1), value=-1), bounds.diff())


@operators.define("forest", lambda parents, sizes: sizes.new_empty(sizes.shape[0], len(ForestColumn)))
def _table(parents: Tensor, sizes: Tensor) -> Tensor:
    """Compute the table by pointer jumping. Each pass looks twice as far up the trees, so even long chains need few."""
    count = len(parents)
    # An extra entry acts as the parent of all the roots, and of itself.
    jumps = [F.pad(parents, (0, 1), value=-1).long() % (count + 1)]
    while 2 ** len(jumps) < count:
        jumps.append(jumps[-1][jumps[-1]])
    members = torch.ones_like(jumps[0])
    for jump in jumps:
        members = members.index_add(0, jump, members)
    members, (families, order) = members[:count], jumps[0][:count].sort(stable=True)
    passed = F.pad(members[order].cumsum(0), (1, 0))
    after_siblings = members.scatter(0, order, passed[:count] - passed[torch.searchsorted(families, families)])
    own = torch.stack([torch.ones_like(members), sizes.long(), after_siblings + 1])
    sums = F.pad(own, (0, 1))
    for jump in jumps:
        sums = sums + sums[:, jump]
    rank = sums[2, :count] - 1
    depth, offset, _ = sums[:, :count] - own
    return torch.stack([parents.long(), depth, offset, rank, rank + members, rank.argsort()], 1).int()
