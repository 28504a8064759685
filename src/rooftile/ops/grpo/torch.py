"""The PyTorch back end, which runs the reference and differentiates it at once with autograd."""

import torch
from torch import Tensor

from rooftile.ops.grpo import reference
from rooftile.ops.grpo.objective import Objective, Rollouts, Terms
from rooftile.runtime import records


def terms(out: Terms, logprobs: Tensor, rollouts: Rollouts, objective: Objective) -> None:
    # Autograd is off inside an operator, and leaving inference mode turns it on again. The hooks override those of any
    # enclosing activation checkpoint.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        p, rollouts = records.map_tensors(lambda x: x.detach().clone(), (logprobs, rollouts))
        losses, sums = reference.terms(p.requires_grad_(), rollouts, objective)
        (slopes,) = torch.autograd.grad(sums[:, 0].sum(), p)
    for output, result in zip(out, (losses, slopes, sums), strict=True):
        output.copy_(result.detach())
