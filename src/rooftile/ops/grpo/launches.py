"""Launches the kernel that computes the objective and its derivatives, which would take PyTorch dozens of launches."""

import math

from torch import Tensor

from rooftile.ops.grpo.objective import Objective, Rollouts, Terms
from rooftile.runtime.launch import Launcher
from rooftile.runtime.tiling import Plan, Tile


def terms(launcher: Launcher[Tile], out: Terms, logprobs: Tensor, rollouts: Rollouts, objective: Objective) -> None:
    o = objective
    args = [part for x in (logprobs, *rollouts) for part in ((None, 0, 0) if x is None else (x, *x.stride()))]
    args += *logprobs.shape, *out, int(o.use_bias_correction_kl), int(o.averages_sequences())
    sapo, vespo = (o.sapo_temperature_pos, o.sapo_temperature_neg), (o.vespo_k_pos, o.vespo_k_neg)
    gates = vespo if o.loss_type == "vespo" else sapo
    rates = max(1e-4, o.vespo_lambda_pos), max(1e-4, o.vespo_lambda_neg)
    numbers = o.beta, *o.ratio_bounds(), math.inf if o.delta is None else o.delta, *gates, *rates
    form = o.loss_type if o.loss_type in ("cispo", "sapo", "vespo") else "clip"
    # Each sequence gets one program, and the tile is the same for every length.
    plan = Plan(min(len(logprobs), launcher.profile.max_programs), *launcher.tiles)
    sequence = o.importance_sampling_level == "sequence"
    launcher.launch(launcher.kernels._objective, plan, *args, *numbers, FORM=form, SEQUENCE=sequence)
