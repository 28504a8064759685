"""The GRPO loss over (sequences, tokens) log-probabilities."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.grpo import launches
from rooftile.ops.grpo import torch as in_pytorch
from rooftile.ops.grpo.objective import GRPOResult, Objective, Rollouts, Terms
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.runtime import library
from rooftile.runtime.backends import Backend


class PolicyLoss(NamedTuple):
    """One call's checked arguments."""

    backend: Backend
    rollouts: Rollouts
    objective: Objective
    kept_count: Tensor
    #: The sum of the sequences' losses is divided by this.
    divisor: Tensor

    def terms(self, logprobs: Tensor) -> Terms:
        return _grpo_objective(self.backend, logprobs, self.rollouts, self.objective)

    def reduce(self, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
        """Return the total loss, each token's loss, and a tensor of the mean KL and the clipped fraction."""
        totals = terms.sums.sum(0)
        return totals[0] / self.divisor, terms.losses, totals[1:] / self.kept_count

    def result(self, found: LogprobsResult, reduced: tuple[Tensor, ...] | None = None) -> GRPOResult:
        """Build the result. Unless `reduced` is given, compute the loss here, differentiably in `found.logprobs`."""
        loss, per_token, means = reduced or _GrpoLoss.apply(found.logprobs, self)
        kl, clip_ratio = means.detach().unbind()
        logged = per_token.detach(), found.logprobs.detach(), None if found.entropy is None else found.entropy.detach()
        return GRPOResult(loss, *logged, kl if self.objective.beta else None, clip_ratio)


class _GrpoLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, policy: PolicyLoss) -> tuple[Tensor, Tensor, Tensor]:
        terms = policy.terms(logprobs)
        loss, per_token, means = policy.reduce(terms)
        ctx.save_for_backward(logprobs, terms.slopes, policy.divisor)
        ctx.mark_non_differentiable(per_token, means)
        return loss, per_token, means

    @staticmethod
    @library.first_order
    def backward(ctx: Any, saved: tuple[Tensor, ...], grad: Tensor, *_: Tensor) -> library.Gradients:
        slopes, divisor = saved[1:]
        return slopes * (grad / divisor), None


@dispatch.GRPO.operator(launches.terms, in_pytorch.terms)
def _grpo_objective(backend: Backend, logprobs: Tensor, rollouts: Rollouts, objective: Objective) -> Terms:
    shape = logprobs.shape
    return Terms(logprobs.new_empty(shape), logprobs.new_empty(shape), logprobs.new_empty(shape[0], 3))
