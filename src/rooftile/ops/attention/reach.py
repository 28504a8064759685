"""The attention pattern: which keys each query sees. It takes linear memory, and is built without a device sync."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import checks


class Reach(NamedTuple):
    causal: bool = True
    window: int | None = None
    #: The offsets that cut the batch's tokens, laid end to end, into documents. They ascend from 0 to the count of
    #: tokens, and only the first `documents + 1` matter. Tokens of the first and last documents, which are often empty,
    #: see no keys.
    bounds: Tensor | None = None
    #: The count of documents, including the first and last. It stays on the device.
    documents: Tensor | None = None
    #: A (batch, length) mask that is False for a token that no query sees.
    present: Tensor | None = None
    #: The table of `forest.py`, if some documents continue others. It requires `causal`.
    forest: Tensor | None = None


def check_cu_seqlens(cu_seqlens: Tensor, device: torch.device) -> None:
    """Check the type, shape and device of `cu_seqlens`. `cut_at` checks its values on the device."""
    checks.tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), device=device)
    if cu_seqlens.dim() != 1 or not cu_seqlens.shape[0]:
        raise ValueError(f"cu_seqlens must have shape (documents + 1,), got {tuple(cu_seqlens.shape)}")


def cut_at(cu_seqlens: Tensor, tokens: int, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    """Convert `cu_seqlens` to the `bounds` and `documents` of a `Reach`."""
    # A kernel may start before the asynchronous assert fires, so invalid values are also replaced with safe ones.
    mended = cu_seqlens.clamp(0, tokens).cummax(0).values
    message = "cu_seqlens must not decrease, and must lie between 0 and the count of tokens"
    checks.require_when_run(mended == cu_seqlens, ValueError, message)
    # Passing `tokens` as F.pad's value would make the compiler specialise on it.
    bounds = torch.cat([F.pad(mended, (1, 0)), mended.new_full((1,), tokens)]).to(dtype)
    return bounds, bounds.new_full((1,), cu_seqlens.shape[0] + 1)


def cut_where_changed(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `bounds` and `documents` of a `Reach` whose documents are the runs of equal labels in each row."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    numbers = starts.flatten().cumsum(0, dtype=torch.int32)
    # The count of documents is not known on the host, so `bounds` has room for one document per token.
    wanted = torch.arange(numbers.shape[0] + 3, dtype=torch.int32, device=labels.device)
    return torch.searchsorted(numbers, wanted, out_int32=True), numbers[-1:] + 2
