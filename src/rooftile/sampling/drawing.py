"""Drawing each row's token from its logits, with no wait for the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import library

#: A token is drawn in two stages: first a block of the vocabulary, and then a token within that block. Each stage takes
#: one uniform random number.
STAGES = 2
_BLOCK = 128


class Filters(NamedTuple):
    """The filters act in the order of these fields, as in transformers."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def bytes_per_logit(self) -> int:
        """Return roughly how many bytes `draw` takes for each logit. `top_p` needs more, because it sorts."""
        return 48 if self.top_p < 1 else 20


def draw(logits: Tensor, uniforms: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
    """Draw a token for each row. Return the tokens and their unfiltered log-probabilities.

    `logits` is (rows, classes), and `uniforms` is (rows, STAGES) in fp64.
    """
    if padding := -logits.shape[1] % _BLOCK:
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, _BLOCK))
    # A reduction in two stages has enough rows to fill a GPU.
    scores = blocks - library.widen(blocks.amax(2).amax(1))[:, None, None]
    scores = scores if filters.temperature == 1 else scores / filters.temperature
    weights = scores.exp()
    sums = weights.sum(2)
    # Among tied tokens, `argmax` takes the first, as greedy `generate` does.
    tokens = logits.argmax(1, keepdim=True) if filters.top_k == 1 else _drawn(weights, sums, uniforms, filters)
    return tokens[:, 0], scores.flatten(1).gather(1, tokens)[:, 0] - sums.sum(1).log()


def _drawn(weights: Tensor, sums: Tensor, uniforms: Tensor, filters: Filters) -> Tensor:
    """Draw tokens from unnormalised probabilities of shape (rows, blocks, block size). `sums` has each block's sum."""
    if filters.top_k or filters.top_p < 1 or filters.min_p:
        weights = _filtered(weights.flatten(1), filters).view_as(weights)
        sums = weights.sum(2)
    block = _inverse_cdf(sums, uniforms[:, :1])
    within = weights.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return torch.add(_inverse_cdf(within, uniforms[:, 1:]), block, alpha=_BLOCK)


def _filtered(weights: Tensor, filters: Filters) -> Tensor:
    """Zero the weights of the tokens that a filter drops. Each row's largest weight must be 1."""
    classes, top_k = weights.shape[1], min(filters.top_k, weights.shape[1])
    if top_k or filters.top_p < 1:
        # Classes that tie with the last of the top k are kept too, so a few more are looked at.
        ordered, order = weights.topk(min(classes, 2 * top_k + _BLOCK)) if top_k else weights.sort(descending=True)
        ordered = ordered.where(ordered >= ordered[:, top_k - 1, None], 0) if top_k else ordered
        if filters.top_p < 1:
            before = ordered.cumsum(1) - ordered
            ordered = ordered.where((before < filters.top_p * ordered.sum(1, True)) | (before == 0), 0)
        weights = torch.zeros_like(weights).scatter_(1, order, ordered)
    return weights.where(weights >= filters.min_p, 0) if filters.min_p else weights


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw an index for each row in proportion to its weights. A zero weight is never drawn, however the sums round."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    return ((cumulative >= uniform * cumulative[:, -1:]) & (weights > 0)).view(torch.uint8).argmax(1, keepdim=True)
