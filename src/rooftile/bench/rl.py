"""The log-probability and GRPO ops as workloads, and their peers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.cross_entropy import SPREAD, head_floors, head_operands, trl_logprobs
from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger, require
from rooftile.ops.grpo import reference
from rooftile.ops.grpo.linear import linear_grpo_loss
from rooftile.ops.grpo.op import grpo_loss
from rooftile.ops.logprobs import reference as logprobs_reference
from rooftile.ops.logprobs.linear import linear_token_logprobs
from rooftile.ops.logprobs.op import token_logprobs
from rooftile.ops.logprobs.result import LogprobsResult

_BETA, _EPSILON = 0.04, 0.2


def _head(case: Case, device: torch.device) -> Inputs:
    return head_operands(case, device) | {"tokens": torch.randint(case.shape[-1], case.shape[:-2], device=device)}


def _logits(unused: int, case: Case, device: torch.device) -> Inputs:
    *rows, length, classes = case.shape
    logits = torch.empty(*rows, length + unused, classes, dtype=case.torch_dtype, device=device).normal_(std=SPREAD)
    return {"logits": logits.requires_grad_(), "tokens": torch.randint(classes, (*rows, length), device=device)}


def _completions(source: Function, case: Case, device: torch.device) -> Inputs:
    inputs: Inputs = source(case, device)
    with torch.no_grad():
        now = _logprobs(**inputs)
    # A quarter of the ratios are far outside the clip's range, and none so near its ends that rounding would matter.
    shift = 0.05 * torch.rand_like(now) + 0.5 * torch.randn_like(now).sign() * (torch.rand_like(now) < 0.25)
    return inputs | {
        "advantages": torch.linspace(1.5, -0.5, len(now), device=device),
        "mask": torch.ones_like(inputs["tokens"]),
        "old_logprobs": now + shift,
        "ref_logprobs": now + 0.3 * torch.randn_like(now),
    }


def _logprobs(
    tokens: Tensor, logits: Tensor | None = None, input: Tensor | None = None, linear_weight: Tensor | None = None
) -> Tensor:
    if logits is None:
        assert input is not None and linear_weight is not None
        logits = F.linear(input, linear_weight)
    if logits.shape[:-1] != tokens.shape:
        logits = logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def _options(case: Case) -> dict[str, Any]:
    # Liger corrects the bias of a sequence-level KL in its own way, so the correction is off for every provider.
    level = "sequence" if case.variant == "sequence" else "token"
    return {"importance_sampling_level": level, "beta": _BETA, "use_bias_correction_kl": False}


def _field(name: str, function: Function, **options: Any) -> Function:
    return lambda **inputs: getattr(function(**inputs, **options), name)


def _with_objective(logprobs: Function, case: Case) -> Function:
    def loss(advantages: Tensor, mask: Tensor, old_logprobs: Tensor, ref_logprobs: Tensor, **inputs: Tensor) -> Tensor:
        options: dict[str, Any] = _options(case) | {"old_logprobs": old_logprobs, "ref_logprobs": ref_logprobs}
        return reference.objective(LogprobsResult(logprobs(**inputs), None), advantages, mask, **options).loss

    return loss


def _reference(function: Function, case: Case, inputs: Inputs) -> Function:
    return _field("loss", function, **_options(case), normalizer=inputs["tokens"].numel())


def _logits_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    once = inputs["tokens"].numel() * case.shape[-1] * inputs["logits"].itemsize / ceilings.bytes_per_s
    return once, 3 * once


def _head_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    return head_floors(inputs["tokens"].numel(), inputs["linear_weight"], ceilings)


def _trl(case: Case) -> Function:
    function = trl_logprobs(outputs=("entropy", "mean_logits", "is_top1") if case.variant == "dpo" else ())
    return lambda input, linear_weight, tokens: function(input.flatten(0, -2), linear_weight, tokens.flatten()).view(
        tokens.shape
    )


def _our_head(case: Case) -> Function:
    """The "dpo" variant also returns the entropy and the mean logit, which TRL's DPO trainer logs."""
    logged = case.variant == "dpo"
    return _field("logprobs", linear_token_logprobs, return_entropy=logged, return_mean_logits=logged)


def _liger_logprobs(case: Case) -> Function:
    # On Hopper this peer runs CuTe DSL kernels.
    require("cutlass")
    function = liger("fused_linear_scaled_cross_entropy", "LigerFusedLinearScaledCrossEntropyFunction", "triton")
    return lambda input, linear_weight, tokens: (
        -function(input.flatten(0, -2), linear_weight, tokens.flatten()).view(tokens.shape)
    )


def _liger_loss(language: str, case: Case) -> Function:
    function = liger("grpo_loss", "GrpoLossFunction", language)
    # The first True is `inplace`, Liger's faster backward.
    options = 1.0, _BETA, _EPSILON, _EPSILON, True, "dapo", None, True, _options(case)["importance_sampling_level"]

    def loss(**x: Tensor) -> Any:
        order = "logits", "old_logprobs", "ref_logprobs", "tokens", "advantages", "mask"
        return function(*(x[name] for name in order), *options)[0]

    return loss


def _liger_head(tuned: bool, case: Case) -> Function:
    if case.variant == "frozen":
        raise Unavailable("it always forms the weight's gradient")
    # By default Liger takes one sequence at a time, and without autocast it multiplies its gradients in fp32.
    options = _options(case) | {"chunk_size": case.shape[0] if tuned else 1}
    module = require("liger_kernel.chunked_loss").LigerFusedLinearGRPOLoss(**options, use_ref_model=False)

    def loss(**x: Tensor) -> Any:
        order = "input", "linear_weight", "tokens", "mask", "advantages"
        with torch.autocast(x["input"].device.type, case.torch_dtype, enabled=tuned and case.dtype != "float32"):
            return module(*(x[name] for name in order), None, x["ref_logprobs"], x["old_logprobs"])[0]

    return loss


_VOCABULARY = 151936

WORKLOADS = {
    "token_logprobs": OpWorkload(
        dims="TOKENS[x...]xCLASSES",
        ranks=range(2, 9),
        variants=("plain",),
        cases=[((8192, _VOCABULARY), "plain")],
        cpu_shape=(256, 8192),
        inputs=partial(_logits, 0),
        floors=_logits_floors,
        reference=lambda case, inputs: _field("logprobs", logprobs_reference.token_logprobs),
        ours=lambda case: _field("logprobs", token_logprobs),
        modes={"entropy": {"return_entropy": True}},
        eager=lambda case: _logprobs,
        peers={},
    ),
    "linear_token_logprobs": OpWorkload(
        dims="TOKENSxHIDDENxCLASSES",
        ranks=range(3, 4),
        variants=("plain", "frozen", "dpo"),
        cases=[((8192, 4096, _VOCABULARY), variant) for variant in ("frozen", "plain", "dpo")],
        cpu_shape=(2048, 64, 4096),
        inputs=_head,
        floors=_head_floors,
        reference=lambda case, inputs: _field("logprobs", logprobs_reference.linear_token_logprobs),
        ours=_our_head,
        modes={"all-logits": {"max_workspace_bytes": 2**62}},
        eager=lambda case: _logprobs,
        shared=("linear_weight",),
        peers={"liger": _liger_logprobs, "trl": _trl},
    ),
    "grpo_loss": OpWorkload(
        dims="SEQUENCESxLENGTHxCLASSES",
        ranks=range(3, 4),
        variants=("plain", "sequence"),
        cases=[((8, 1024, _VOCABULARY), "plain"), ((8, 1024, _VOCABULARY), "sequence")],
        cpu_shape=(4, 64, 8192),
        inputs=partial(_completions, partial(_logits, 1)),
        floors=_logits_floors,
        reference=partial(_reference, reference.grpo_loss),
        ours=lambda case: _field("loss", grpo_loss, **_options(case)),
        modes={"overwrite": {"overwrite_input": True}},
        eager=partial(_with_objective, _logprobs),
        peers={f"liger-{language}": partial(_liger_loss, language) for language in ("triton", "cutile")},
    ),
    "linear_grpo_loss": OpWorkload(
        dims="SEQUENCESxLENGTHxHIDDENxCLASSES",
        ranks=range(4, 5),
        variants=("plain", "sequence", "frozen"),
        cases=[((8, 1024, 4096, _VOCABULARY), "plain"), ((8, 1024, 4096, _VOCABULARY), "sequence")],
        cpu_shape=(8, 256, 64, 4096),
        inputs=partial(_completions, _head),
        floors=_head_floors,
        reference=partial(_reference, reference.linear_grpo_loss),
        ours=lambda case: _field("loss", linear_grpo_loss, **_options(case)),
        eager=partial(_with_objective, _logprobs),
        shared=("linear_weight",),
        peers={
            "liger": partial(_liger_head, True),
            "liger-default": partial(_liger_head, False),
            "trl": lambda case: _with_objective(_trl(case), case),
        },
    ),
}
