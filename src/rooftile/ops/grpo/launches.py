"""The objective and its slopes in one launch, in place of dozens."""

import math
from typing import Any

from torch import Tensor

from rooftile.ops.grpo.policy import unpack
from rooftile.runtime import tiling
from rooftile.runtime.backends import Kernels
from rooftile.runtime.devices import profile_for
from rooftile.runtime.launch import launch


def grpo_objective(kernels: Kernels, logprobs: Tensor, *args: Any) -> None:
    batch, rule, outputs = unpack(args)
    operands = [part for x in (logprobs, *batch) for part in ((None, 0, 0) if x is None else (x, *x.stride()))]
    form = rule.loss_type if rule.loss_type in ("cispo", "sapo", "vespo") else "clip"
    launch(
        kernels._objective, tiling.sequences(profile_for(logprobs.device), len(logprobs)), logprobs.device,
        *operands, *logprobs.shape, *outputs, int(rule.correct_kl), int(rule.loss_type in ("grpo", "sapo")), rule.beta,
        rule.low, rule.high, math.inf if rule.delta is None else rule.delta, rule.pos, rule.neg, rule.lambda_pos,
        rule.lambda_neg, FORM=form, SEQUENCE=rule.sequence_level,
    )  # fmt: skip
