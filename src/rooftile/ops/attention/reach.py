"""Which keys each query sees. Its size is linear in the length, and making it never waits for the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import checks


class Reach(NamedTuple):
    causal: bool = True
    window: int | None = None
    #: Where the batch's tokens, end to end, are cut into documents. They ascend from 0 to the count of tokens, and only
    #: the first `documents + 1` matter. Tokens of the first document and of the last, often empty, see nothing.
    bounds: Tensor | None = None
    #: The count of documents, those two included. It stays on the device.
    documents: Tensor | None = None
    #: (batch, length), and False for a token that no query sees.
    present: Tensor | None = None
    #: If some documents continue others, the table of `forest.py`. It needs `causal`.
    forest: Tensor | None = None


def check_cu_seqlens(cu_seqlens: Tensor, device: torch.device) -> None:
    """Check all but its values, which `cut_at` checks on the device."""
    checks.tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), device=device)
    if cu_seqlens.dim() != 1 or not cu_seqlens.shape[0]:
        raise ValueError(f"cu_seqlens must have shape (documents + 1,), got {tuple(cu_seqlens.shape)}")


def cut_at(cu_seqlens: Tensor, tokens: int, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    """A reach's `bounds` and `documents`."""
    # A kernel may start before the device's assert has stopped it, so bad values are mended as well.
    mended = cu_seqlens.clamp(0, tokens).cummax(0).values
    message = "cu_seqlens must not decrease, and must lie between 0 and the count of tokens"
    checks.require_when_run(mended == cu_seqlens, ValueError, message)
    # As a padding value, the count of tokens would be compiled in.
    bounds = torch.cat([F.pad(mended, (1, 0)), mended.new_full((1,), tokens)]).to(dtype)
    return bounds, bounds.new_full((1,), cu_seqlens.shape[0] + 1)


def cut_where_changed(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The same, for documents that are the runs of equal values in each row of (batch, length)."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    numbers = starts.flatten().cumsum(0, dtype=torch.int32)
    # Their count is not known here, so there is room for a document for each token.
    wanted = torch.arange(numbers.shape[0] + 3, dtype=torch.int32, device=labels.device)
    return torch.searchsorted(numbers, wanted, out_int32=True), numbers[-1:] + 2
