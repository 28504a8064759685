"""The per-pair formula of each loss type."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


class Side(NamedTuple):
    """The chosen completions, or the rejected ones. Each field has a value for each pair."""

    #: The policy's and the reference model's log-probabilities, summed over the unmasked tokens.
    policy: Tensor
    reference: Tensor
    #: The count of unmasked tokens, but at least 1.
    length: Tensor

    @property
    def ratio(self) -> Tensor:
        return self.policy - self.reference

    @property
    def mean_ratio(self) -> Tensor:
        return self.ratio / self.length


class Pairs(NamedTuple):
    chosen: Side
    rejected: Side
    beta: float
    smoothing: float
    simpo_gamma: float
    discopop_tau: float

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen.ratio - self.rejected.ratio)

    @property
    def mean_gap(self) -> Tensor:
        return self.chosen.mean_ratio - self.rejected.mean_ratio

    @property
    def rewards(self) -> tuple[Tensor, Tensor]:
        return self.beta * self.chosen.ratio, self.beta * self.rejected.ratio

    def logistic(self, margin: Tensor) -> Tensor:
        """Return -log(sigmoid(margin)), with a fraction `smoothing` of the labels assumed to be flipped."""
        return softplus(-margin) + self.smoothing * margin


def _exo(pairs: Pairs) -> Tensor:
    log_p = torch.stack([pairs.margin, torch.zeros_like(pairs.margin)]).log_softmax(0)
    right, wrong = log_p[0], log_p[1]
    return right.exp() * (right - math.log1p(-pairs.smoothing)) + wrong.exp() * (wrong - math.log(pairs.smoothing))


def _nca(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards
    return softplus(-chosen) + (softplus(chosen) + softplus(rejected)) / 2


def _sppo(pairs: Pairs) -> Tensor:
    target = 0.5 / pairs.beta
    return (pairs.chosen.ratio - target).square() + (pairs.rejected.ratio + target).square()


def _aot(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.chosen, pairs.rejected
    policy, reference = chosen.policy - rejected.policy, chosen.reference - rejected.reference
    return pairs.logistic(pairs.beta * (policy.sort().values - reference.sort().values))


def _discopop(pairs: Pairs) -> Tensor:
    margin, blend = pairs.margin, pairs.margin / pairs.discopop_tau
    # The second term is written as one exponential, so that it cannot become 0 times inf.
    return softplus(-margin) * torch.sigmoid(-blend) + torch.exp(-margin - softplus(-blend))


def _udpo(pairs: Pairs) -> Tensor:
    odds, margin = pairs.smoothing / (1 - pairs.smoothing), pairs.margin
    flipped = softplus(math.log(odds) - margin) if odds else 0
    return (1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * (softplus(-margin) - flipped)


def _orpo(pairs: Pairs) -> Tensor:
    def log_odds(side: Side) -> Tensor:
        # A completion that is certain, or empty, would have infinite odds.
        log_p = side.mean_ratio.clamp_max(-torch.finfo(torch.float32).eps)
        return log_p - torch.log(-torch.expm1(log_p))

    return pairs.beta * softplus(log_odds(pairs.rejected) - log_odds(pairs.chosen))


OBJECTIVES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda x: softplus(-x.margin),
    "sigmoid_norm": lambda x: softplus(-x.beta * x.mean_gap),
    "hinge": lambda x: (1 - x.margin).relu(),
    "ipo": lambda x: (x.mean_gap - 0.5 / x.beta).square(),
    "robust": lambda x: softplus(-x.margin) - x.smoothing / (1 - 2 * x.smoothing) * x.margin,
    "exo_pair": _exo,
    "nca_pair": _nca,
    "bco_pair": lambda x: softplus(-x.rewards[0]) + softplus(x.rewards[1]),
    "sppo_hard": _sppo,
    "aot": _aot,
    "aot_unpaired": lambda x: x.logistic(x.rewards[0].sort().values - x.rewards[1].sort().values),
    "apo_zero": lambda x: torch.sigmoid(-x.rewards[0]) + torch.sigmoid(x.rewards[1]),
    "apo_down": lambda x: torch.sigmoid(x.rewards[0]) + torch.sigmoid(-x.margin),
    "discopop": _discopop,
    "udpo": _udpo,
    "sft": lambda x: 0 * x.margin,
    "simpo": lambda x: x.logistic(x.beta * x.mean_gap - x.simpo_gamma),
    "cpo": lambda x: x.logistic(x.margin),
    "orpo": _orpo,
}
WITHOUT_REFERENCE = "simpo", "cpo", "orpo"
#: The loss types that add the chosen tokens' cross entropy by default.
WITH_SFT = "sft", "cpo", "orpo"
SMOOTHED = "robust", "exo_pair", "aot", "aot_unpaired", "udpo", "simpo", "cpo"
#: The loss types whose rewards are divided by the completion's length.
BY_LENGTH = "simpo", "orpo"
