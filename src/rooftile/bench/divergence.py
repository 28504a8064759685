"""`divergence` and `linear_divergence` as workloads, and their peers."""

from functools import partial

import torch

from rooftile.bench.cross_entropy import SPREAD, head_floors, head_operands
from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, liger, require
from rooftile.ops.divergence import reference
from rooftile.ops.divergence.linear import linear_divergence
from rooftile.ops.divergence.op import divergence

_BETAS = {"plain": 0.0, "reverse": 1.0, "jsd": 0.5, "frozen": 0.0}
_VOCABULARY = 151936


def _summed(function: Function, case: Case) -> Function:
    return partial(function, beta=_BETAS[case.variant], reduction="sum")


def _logits(case: Case, device: torch.device) -> Inputs:
    student, teacher = (torch.empty(case.shape, dtype=case.torch_dtype, device=device) for _ in range(2))
    return {
        "student_logits": student.normal_(std=SPREAD).requires_grad_(),
        "teacher_logits": teacher.normal_(std=SPREAD),
    }


def _logits_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """Forward and backward each read the student's logits and the teacher's, and backward writes a gradient."""
    once = inputs["student_logits"].nbytes / ceilings.bytes_per_s
    return 2 * once, 5 * once


def _heads(case: Case, device: torch.device) -> Inputs:
    (tokens, *widths, classes), inputs = case.shape, {}
    for side, width in zip(("student", "teacher"), widths, strict=True):
        operands = head_operands(Case(case.op, (tokens, width, classes), case.variant, case.dtype), device).values()
        for name, x in zip(("hidden", "weight"), operands, strict=True):
            inputs[f"{side}_{name}"] = x if side == "student" else x.detach()
    return inputs


def _heads_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    forward, whole = head_floors(case.shape[0], inputs["student_weight"], ceilings)
    teacher, _ = head_floors(case.shape[0], inputs["teacher_weight"], ceilings)
    return forward + teacher, whole + teacher


def _trl(case: Case) -> Function:
    function = require("trl.kernels.chunked_divergence").ChunkedDivergenceFunction.apply
    options = _BETAS[case.variant], 1.0, 1.0, None, 1.0, None
    return lambda student_hidden, student_weight, teacher_hidden, teacher_weight: function(
        student_hidden, student_weight, None, teacher_hidden, teacher_weight, None, *options
    )[0].sum()


def _liger(case: Case) -> Function:
    function, beta = liger("fused_linear_jsd", "LigerFusedLinearJSDFunction", "triton"), _BETAS[case.variant]
    return lambda **heads: len(heads["student_hidden"]) * function(*heads.values(), None, beta)


WORKLOADS = {
    "divergence": OpWorkload(
        dims="TOKENS[x...]xCLASSES",
        ranks=range(2, 9),
        variants=("plain", "reverse", "jsd"),
        cases=[((4096, _VOCABULARY), "plain"), ((4096, _VOCABULARY), "jsd")],
        cpu_shape=(128, 8192),
        inputs=_logits,
        floors=_logits_floors,
        reference=lambda case, inputs: _summed(reference.divergence, case),
        ours=partial(_summed, divergence),
        eager=partial(_summed, reference.divergence),
        peers={},
    ),
    "linear_divergence": OpWorkload(
        dims="TOKENSxSTUDENTxTEACHERxCLASSES",
        ranks=range(4, 5),
        variants=tuple(_BETAS),
        cases=[((8192, 2048, 4096, _VOCABULARY), "plain"), ((8192, 2048, 4096, _VOCABULARY), "jsd")],
        cpu_shape=(512, 32, 64, 4096),
        inputs=_heads,
        floors=_heads_floors,
        reference=lambda case, inputs: _summed(reference.linear_divergence, case),
        ours=partial(_summed, linear_divergence),
        eager=partial(_summed, reference.linear_divergence),
        shared=("student_weight", "teacher_weight"),
        peers={"liger-triton": _liger, "trl": _trl},
    ),
}
