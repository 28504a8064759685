"""Documents that continue one another. The table that describes them is made with no wait for the device."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import checks, operators


class ForestColumn(IntEnum):
    """The table has a row for each document."""

    #: The document that this one continues, or -1; and the count of its ancestors, and of their tokens.
    PARENT = 0
    DEPTH = 1
    OFFSET = 2
    #: In depth-first order, the document and its descendants have the ranks from RANK up to END.
    RANK = 3
    END = 4
    #: The document whose rank is this row's number.
    RANKED = 5


def from_parents(parents: Tensor, bounds: Tensor) -> Tensor:
    """Make the table for a `Reach` with these bounds. Its first and last documents are not among the `parents`."""
    valid = (parents >= -1) & (parents < torch.arange(parents.shape[0], device=parents.device))
    checks.require_when_run(valid, ValueError, "each of parents must be -1 or the index of an earlier document")
    # A kernel may start before the device's assert has stopped it, so bad values are mended as well.
    return _table(F.pad((parents + 1).where(valid & (parents >= 0), -1), (1, 1), value=-1), bounds.diff())


@operators.define("forest", lambda parents, sizes: sizes.new_empty(sizes.shape[0], len(ForestColumn)))
def _table(parents: Tensor, sizes: Tensor) -> Tensor:
    """Each pass doubles how far up the trees it has looked, so even a long chain takes few."""
    count = len(parents)
    # One more entry stands above all the roots, and is its own parent.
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
