"""The two cross entropies as workloads, and their peers."""

import importlib.util
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.bench.timing import Ceilings
from rooftile.bench.workload import Case, Function, Inputs, OpWorkload, Unavailable, liger, require
from rooftile.ops.cross_entropy import reference
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.runtime.tiling import ceil_div

# The logits have this deviation. A few classes then stand out, as in a trained model, so a wrong softmax shows.
SPREAD = 3.0


def _options(case: Case) -> dict[str, Any]:
    return {
        "reduction": "none" if case.variant == "per-token" else "mean",
        "softcap": 30.0 if case.variant == "softcap" else None,
    }


def _labels(case: Case, shape: tuple[int, ...], device: torch.device) -> Tensor:
    labels = torch.randint(case.shape[-1], shape, device=device)
    if case.variant == "half-ignored":
        labels.view(-1)[torch.randperm(labels.numel(), device=device)[: labels.numel() // 2]] = -100
    return labels


def _kept(inputs: Inputs) -> int:
    return int((inputs["target"] != -100).sum())


def _reference(function: Function, case: Case, inputs: Inputs) -> Function:
    return partial(function, **_options(case), normalizer=None if case.variant == "per-token" else _kept(inputs))


def _eager(case: Case) -> Function:
    reduction, softcap = _options(case).values()

    def loss(input: Tensor, target: Tensor, linear_weight: Tensor | None = None) -> Tensor:
        logits = (input if linear_weight is None else F.linear(input, linear_weight)).float()
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction=reduction)

    return loss


def _logits(case: Case, device: torch.device) -> Inputs:
    return {
        "input": torch.empty(case.shape, dtype=case.torch_dtype, device=device).normal_(std=SPREAD).requires_grad_(),
        "target": _labels(case, case.shape[:-1], device),
    }


def _logits_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    """Forward reads the rows that have a label. Backward writes all rows, and rereads only for a per-token loss."""
    logits = inputs["input"]
    read = _kept(inputs) * logits.shape[-1] * logits.itemsize
    reads = 2 if case.variant == "per-token" else 1
    return read / ceilings.bytes_per_s, (reads * read + logits.nbytes) / ceilings.bytes_per_s


def _liger_loss(language: str, case: Case) -> Function:
    function = liger("cross_entropy", "LigerCrossEntropyFunction", language)
    reduction, softcap = _options(case).values()
    # The last option is `in_place`, Liger's faster backward, which only its Triton kernel has.
    options = None, -100, 0.0, 0.0, reduction, softcap, False, False, False, None, language == "triton"
    return lambda input, target: function(input.flatten(0, -2), target.flatten(), *options)[0]


def _transformer_engine(case: Case) -> Function:
    function = require("transformer_engine.pytorch.cross_entropy").parallel_cross_entropy
    if case.variant == "softcap":
        raise Unavailable("it has no softcap")
    mean = case.variant != "per-token"
    return lambda input, target: function(input.flatten(0, -2)[None], target.view(1, -1), 0.0, mean)


def head_operands(case: Case, device: torch.device) -> Inputs:
    *rows, hidden, classes = case.shape
    weight = torch.empty(classes, hidden, dtype=case.torch_dtype, device=device).normal_(std=SPREAD / hidden**0.5)
    return {
        "input": torch.randn(*rows, hidden, dtype=case.torch_dtype, device=device, requires_grad=True),
        "linear_weight": weight.requires_grad_(case.variant != "frozen"),
    }


def head_floors(tokens: int, weight: Tensor, ceilings: Ceilings) -> tuple[float, float]:
    """Count a matmul for the logits and one for each gradient. Each matmul reads or writes the weight once."""
    matmul = max(2 * tokens * weight.numel() / ceilings.flops_per_s, weight.nbytes / ceilings.bytes_per_s)
    return matmul, (2 + weight.requires_grad) * matmul


def _head(case: Case, device: torch.device) -> Inputs:
    return head_operands(case, device) | {"target": _labels(case, case.shape[:1], device)}


def _head_floors(case: Case, inputs: Inputs, ceilings: Ceilings) -> tuple[float, float]:
    return head_floors(_kept(inputs), inputs["linear_weight"], ceilings)


def _liger_head(language: str, tuned: bool, case: Case) -> Function:
    function = liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", language)
    options = [None, None, -100, 0.0, 0.0, *_options(case).values()]
    if tuned:
        # The last option is `chunk_mem_const`, which is set so that Liger takes four chunks, as we do.
        options += [False, None, False, False, False, None, None, ceil_div(case.shape[2], 4 * case.shape[1])]
    return lambda input, linear_weight, target: function(input, linear_weight, target, *options)[0]


def _cut_cross_entropy(case: Case) -> Function:
    function = partial(require("cut_cross_entropy").linear_cross_entropy, **_options(case))
    return lambda input, linear_weight, target: function(input, linear_weight, target)


def _torch_linear(case: Case) -> Function:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"PyTorch {torch.__version__} has no F.linear_cross_entropy")
    reduction, softcap = _options(case).values()
    if softcap is not None:
        raise Unavailable("it has no softcap")
    chunk = ceil_div(case.shape[0], 4)
    options = require("torch.nn").LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
    return partial(require("torch.nn.functional").linear_cross_entropy, reduction=reduction, options=options)


def trl_logprobs(softcap: float | None = None, outputs: tuple[str, ...] = ()) -> Function:
    """Return TRL's chunked head as a function of hidden states, a weight and tokens."""
    function = require("trl.kernels.chunked_logprob").ChunkedLogProbFunction.apply
    # TRL's backward imports a ZeRO-3 helper, which does nothing on one GPU, from a module that needs `datasets`.
    if importlib.util.find_spec("datasets") is None:
        utils: Any = SimpleNamespace(maybe_gather_lm_head_ctx=lambda *_: nullcontext())
        sys.modules.setdefault("trl.trainer.utils", utils)
    return lambda input, weight, tokens: function(
        input, weight, None, tokens, 1.0, 32768, softcap, 1.0, outputs, None, None
    )[0]


def _trl(case: Case) -> Function:
    reduction, softcap = _options(case).values()
    function = trl_logprobs(softcap)

    def loss(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
        if case.variant == "half-ignored":
            input, target = input[target != -100], target[target != -100]
        losses: Tensor = -function(input, linear_weight, target)
        return losses if reduction == "none" else losses.mean()

    return loss


WORKLOADS = {
    "cross_entropy": OpWorkload(
        dims="TOKENS[x...]xCLASSES",
        ranks=range(2, 9),
        variants=("plain", "per-token", "half-ignored", "softcap"),
        cases=[((8192, 4, 128256), "plain"), ((8192, 4, 128256), "per-token"), ((16384, 50257), "plain")],
        cpu_shape=(256, 8192),
        inputs=_logits,
        floors=_logits_floors,
        reference=partial(_reference, reference.cross_entropy),
        ours=lambda case: partial(cross_entropy, **_options(case)),
        modes={"overwrite": {"overwrite_input": True}, "consume": {"consume_input": True}},
        eager=_eager,
        peers={
            "liger-triton": partial(_liger_loss, "triton"),
            "liger-cutile": partial(_liger_loss, "cutile"),
            "transformer-engine": _transformer_engine,
        },
    ),
    "linear_cross_entropy": OpWorkload(
        dims="TOKENSxHIDDENxCLASSES",
        ranks=range(3, 4),
        variants=("plain", "per-token", "half-ignored", "softcap", "frozen"),
        cases=[
            ((8192, 4096, 128256), "plain"),
            ((32768, 4096, 128256), "plain"),
            ((8192, 4096, 128256), "half-ignored"),
            ((8192, 4096, 128256), "frozen"),
            ((8192, 2304, 256000), "softcap"),
            ((16384, 896, 151936), "plain"),
            ((8192, 2880, 201088), "plain"),
            ((16381, 768, 50257), "plain"),
            ((256, 576, 49152), "plain"),
        ],
        cpu_shape=(2048, 64, 4096),
        inputs=_head,
        floors=_head_floors,
        reference=partial(_reference, reference.linear_cross_entropy),
        ours=lambda case: partial(linear_cross_entropy, **_options(case)),
        eager=_eager,
        shared=("linear_weight",),
        peers={
            "torch-linear-ce": _torch_linear,
            "liger-triton": partial(_liger_head, "triton", True),
            "liger-triton-default": partial(_liger_head, "triton", False),
            "liger-cutile": partial(_liger_head, "cutile", False),
            "cut-cross-entropy": _cut_cross_entropy,
            "trl": _trl,
        },
    ),
}
