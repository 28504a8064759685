"""The gated delta rule over packed documents. It runs in flash-linear-attention where possible, and else in PyTorch.

For each token, a head's state S of (key channels, value channels) first decays, and then moves what it holds for the
token's key some way towards the token's value. The output is what S then holds for the query.
"""

import itertools
from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module, metadata, util
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from rooftile.layer.arrays import np
from rooftile.layer.layout import sent_to
from rooftile.layer.recurrent import fla_tuning
from rooftile.ops import dispatch
from rooftile.runtime import library
from rooftile.runtime.tiling import ceil_div

CHUNK = 64
_INSTALL = "pip install 'rooftile[hybrid]'"


class DeltaOperands(NamedTuple):
    """The delta rule's inputs.

    q, k and v are (..., heads, channels). q and k may have fewer heads than v, and the rule L2-normalises them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    #: Both are (..., heads): the logarithm of the decay, and how far the state moves towards the value (beta).
    decay: Tensor
    strength: Tensor


class Documents:
    """The sizes of some adjacent, non-empty documents, and the index tables that are derived from those sizes."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._device = np.asarray(sizes), device
        self.bounds = torch.tensor([0, *itertools.accumulate(sizes)], device="cpu")

    @cached_property
    def bounds_on_device(self) -> Tensor:
        return sent_to(self._device, self.bounds)

    @cached_property
    def chunks(self) -> "Chunks":
        order, starts = np.argsort(-self.sizes, kind="stable"), self.bounds.numpy()
        offsets = range(0, ceil_div(int(self.sizes.max()), CHUNK) * CHUNK, CHUNK)
        running = [order[: (self.sizes > offset).sum()] for offset in offsets]
        tokens = np.concatenate([starts[x] + offset for x, offset in zip(running, offsets, strict=True)])
        tokens = tokens[:, None] + np.arange(CHUNK)
        tokens = np.where(tokens < starts[np.concatenate(running) + 1, None], tokens, starts[-1])
        tables = tokens, np.argsort(tokens.ravel())[: starts[-1]], order, np.argsort(order)
        return Chunks([len(x) for x in running], *[sent_to(self._device, x) for x in tables])


class Chunks(NamedTuple):
    """All the documents' first chunks, then their second ones, and so on. Longer documents come first."""

    #: How many documents have a first chunk, a second one, and so on.
    counts: list[int]
    #: `tokens` is (chunks, CHUNK), and holds each token's index, or the token count after a document's end. `places`
    #: is the inverse mapping.
    tokens: Tensor
    places: Tensor
    #: The documents' indices from the longest to the shortest, and each document's rank in that order.
    order: Tensor
    ranks: Tensor

    @staticmethod
    def of_rows(rows: int, length: int, device: torch.device) -> "Chunks":
        """Cut documents of one length into chunks, with no copy from the host."""
        tokens, order = torch.arange(rows * length, device=device), torch.arange(rows, device=device)
        padded = F.pad(tokens.view(rows, length), (0, -length % CHUNK), value=len(tokens))
        chunks = torch.cat(parts := padded.split(CHUNK, 1))
        return Chunks([rows] * len(parts), chunks, chunks.flatten().argsort()[: len(tokens)], order, order)


def run(operands: DeltaOperands, documents: Documents, state: Tensor | None, with_state: bool) -> tuple[Tensor, Tensor]:
    """Run the rule on operands of shape (tokens, ...), starting each document from `state` if that is given.

    Return the output and each document's final state. The states may be missing unless `with_state` is true.
    """
    if not runs_in_fla(operands.q):
        return in_pytorch(operands, documents.chunks, state)
    output, last = in_fla(
        DeltaOperands(*[x[None] for x in operands]),
        initial_state=state,
        output_final_state=with_state,
        cu_seqlens=documents.bounds_on_device,
        cu_seqlens_cpu=documents.bounds,
    )
    return output[0], last


def in_fla(operands: DeltaOperands, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Call flash-linear-attention on operands of shape (1, tokens, ...). Return the output and the final states."""
    if _is_on_hopper(operands.q):
        fla_tuning.install()
    rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    output, last = rule(*operands, use_qk_l2norm_in_kernel=True, **keywords)
    return output, last


def runs_in_fla(like: Tensor) -> bool:
    return not (like.is_cpu or why_in_pytorch(like))


def why_in_pytorch(like: Tensor) -> str:
    """Say why flash-linear-attention does not run the rule on such a tensor, or return ""."""
    if dispatch.select("rms_norm", like) == "torch":
        return "no kernels run on these tensors"
    return _why_not_fla(_is_on_hopper(like))


def _is_on_hopper(x: Tensor) -> bool:
    return x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device)[0] == 9


@cache
def _why_not_fla(on_hopper: bool) -> str:
    if util.find_spec("fla") is None or TorchVersion(metadata.version("fla-core")) < "0.6":
        return f"it needs flash-linear-attention 0.6: {_INSTALL}"
    if on_hopper and TorchVersion(import_module("triton").__version__) < "3.7.1" and not util.find_spec("tilelang"):
        return "on Hopper, flash-linear-attention's backward needs Triton 3.7.1 or tilelang: install either"
    return ""


def step(operands: DeltaOperands, state: Tensor) -> Tensor:
    """Run the rule for one new token of each row. The operands are (rows, ...), and `state` is updated in place."""
    q, k, v, decay, strength = _prepared(operands)
    state.mul_(decay.exp()[..., None, None])
    with torch.autocast(q.device.type, enabled=False):
        for_key, for_query = (torch.stack([k, q], -2) @ state).unbind(-2)
    change = strength[..., None] * (v - for_key)
    state.addcmul_(k[..., None], change[..., None, :])
    return (for_query + (q * k).sum(-1, keepdim=True) * change).to(operands.v.dtype)


def _prepared(operands: DeltaOperands) -> DeltaOperands:
    q, k, *rest = map(library.widen, operands)
    group = rest[0].shape[-2] // q.shape[-2]
    q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(group, -2) for x in (q, k))
    return DeltaOperands(q * q.shape[-1] ** -0.5, k, *rest)


def in_pytorch(operands: DeltaOperands, chunks: Chunks, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the rule in PyTorch, with the arguments and results of `run`."""
    with torch.autocast(operands.q.device.type, enabled=False):
        return _by_chunk(operands, chunks, state)


def _by_chunk(operands: DeltaOperands, chunks: Chunks, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Within a chunk, one triangular solve gives every token's change to the state. Only the chunks run in sequence."""
    # A token of zeros leaves the state as it is.
    filled = (F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))[chunks.tokens] for x in _prepared(operands))
    q, k, v, decay, strength = (x.transpose(1, 2) for x in filled)
    since_start, strength = decay.cumsum(2)[..., None], strength[..., None]
    between = (since_start - since_start.mT).tril().exp().tril()
    targets = strength * torch.cat([v, since_start.exp() * k], 3)
    solved = torch.linalg.solve_triangular(strength * (k @ k.mT) * between, targets, upper=False, unitriangular=True)
    whole = since_start[:, :, -1:]
    terms = *solved.split([v.shape[3], k.shape[3]], 3), q * since_start.exp(), (q @ k.mT) * between
    terms += (k * (whole - since_start).exp()).mT, whole.exp()

    state = q.new_zeros(len(chunks.order), *k.shape[1::2], v.shape[3]) if state is None else state[chunks.order]
    outputs, ended = [], []
    for values, keys, queries, scores, writes, remaining in zip(*[x.split(chunks.counts) for x in terms], strict=True):
        state, finished = state.split([len(values), len(state) - len(values)])
        changes = values - keys @ state
        outputs.append(queries @ state + scores @ changes)
        ended.append(finished.clone())
        state = remaining * state + writes @ changes
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output.to(operands.v.dtype), torch.cat([state, *reversed(ended)]).index_select(0, chunks.ranks)
