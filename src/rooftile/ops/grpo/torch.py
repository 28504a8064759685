"""The PyTorch back end: the reference, differentiated on the spot."""

import torch
from torch import Tensor

from rooftile.ops.grpo import reference
from rooftile.ops.grpo.objective import Objective, Rollouts, Terms
from rooftile.runtime import records


def terms(out: Terms, logprobs: Tensor, rollouts: Rollouts, objective: Objective) -> None:
    # This runs below autograd. Leaving inference mode turns that on again, and the hooks keep a checkpoint's out of it.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        p, rollouts = records.map_tensors(lambda x: x.detach().clone(), (logprobs, rollouts))
        losses, sums = reference.terms(p.requires_grad_(), rollouts, objective)
        (slopes,) = torch.autograd.grad(sums[:, 0].sum(), p)
    for output, result in zip(out, (losses, slopes, sums), strict=True):
        output.copy_(result.detach())
