"""`preference_loss`. It handles only a few numbers per token, so it runs in plain PyTorch on every back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rooftile.ops.preference import objectives
from rooftile.ops.preference.objectives import Pairs, Side
from rooftile.runtime import checks
from rooftile.runtime.library import record, widen


@record
@dataclass(frozen=True)
class PreferenceResult:
    """The loss and the rewards. Only `loss` is differentiable."""

    loss: Tensor
    #: For each pair, beta times the difference between the policy's and the reference's log-probabilities.
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def preference_loss(
    chosen_logprobs: Tensor,
    rejected_logprobs: Tensor,
    chosen_mask: Tensor,
    rejected_mask: Tensor,
    *,
    ref_chosen: Tensor | None = None,
    ref_rejected: Tensor | None = None,
    loss_type: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    sft_weight: float | None = None,
    simpo_gamma: float = 0.5,
    discopop_tau: float = 0.05,
) -> PreferenceResult:
    """Compute DPO or a related loss, as a mean over pairs, in fp32.

    Args:
        chosen_logprobs, rejected_logprobs: (pairs, length), where each has its own length.
        chosen_mask, rejected_mask: Nonzero at the tokens that count.
        ref_chosen, ref_rejected: The reference model's log-probabilities, for each token or summed as (pairs,).
        sft_weight: The weight of the chosen tokens' mean cross entropy. The default is 1 for "sft", "cpo" and "orpo",
            and otherwise 0.
    """
    checks.one_of("loss_type", loss_type, list(objectives.OBJECTIVES))
    if (ref_chosen is None) != (ref_rejected is None):
        raise ValueError("ref_chosen and ref_rejected must be given together")
    if ref_chosen is not None and loss_type in objectives.WITHOUT_REFERENCE:
        raise ValueError(f"loss_type {loss_type!r} has no reference model, so it takes no ref_chosen")
    chosen = _side("chosen", chosen_logprobs, chosen_mask, ref_chosen, chosen_logprobs)
    rejected = _side("rejected", rejected_logprobs, rejected_mask, ref_rejected, chosen_logprobs)
    beta, smoothing = checks.divisor("beta", beta), _smoothing(label_smoothing, loss_type)
    gamma, tau = checks.number("simpo_gamma", simpo_gamma), checks.divisor("discopop_tau", discopop_tau)
    weight = float(loss_type in objectives.WITH_SFT) if sft_weight is None else sft_weight

    losses = objectives.OBJECTIVES[loss_type](Pairs(chosen, rejected, beta, smoothing, gamma, tau))
    loss = losses.sum() / max(1, losses.shape[0])
    if checks.number("sft_weight", weight, 0):
        loss = loss - weight * chosen.policy.sum() / (chosen_mask != 0).sum().clamp_min(1)
    ratios = [side.mean_ratio if loss_type in objectives.BY_LENGTH else side.ratio for side in (chosen, rejected)]
    return PreferenceResult(loss, *[beta * ratio.detach() for ratio in ratios])


def _side(name: str, logprobs: Tensor, mask: Tensor, reference: Tensor | None, chosen: Tensor) -> Side:
    checks.tensor(f"{name}_logprobs", logprobs, min_dims=2, device=getattr(chosen, "device", None))
    if logprobs.dim() != 2 or logprobs.shape[0] != chosen.shape[0]:
        raise ValueError(f"{name}_logprobs must have shape ({chosen.shape[0]}, length), got {tuple(logprobs.shape)}")
    checks.tensor(f"{name}_mask", mask, checks.MASKS, shape=logprobs.shape, device=chosen.device)
    kept = mask != 0
    policy = widen(logprobs).where(kept, 0).sum(1)
    if reference is None:
        return Side(policy, torch.zeros_like(policy), kept.sum(1).clamp_min(1))
    summed = isinstance(reference, Tensor) and reference.dim() == 1
    checks.tensor(f"ref_{name}", reference, shape=policy.shape if summed else logprobs.shape, device=chosen.device)
    reference = widen(reference.detach())
    return Side(policy, reference if summed else reference.where(kept, 0).sum(1), kept.sum(1).clamp_min(1))


def _smoothing(value: float, loss_type: str) -> float:
    value = checks.number("label_smoothing", value, 0, 0.5, above=loss_type == "exo_pair")
    if value == 0.5:
        raise ValueError("label_smoothing must be below 0.5, at which the labels say nothing")
    if value and loss_type not in objectives.SMOOTHED:
        raise ValueError(f"label_smoothing needs a loss_type among {', '.join(objectives.SMOOTHED)}, got {loss_type!r}")
    return value
