"""TRL's trainers never call a model's loss. They share one private function for the head, which this replaces."""

from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.ops import head
from rooftile.ops.cross_entropy import linear
from rooftile.ops.logprobs.op import per_token, transforms
from rooftile.runtime.checks import is_dtensor
from rooftile.runtime.library import autocast_dtype

_VERSION = "1.20."
_OUTPUTS = {"log_probs", "entropy", "is_top1"}


def patch_trl() -> None:
    """Make TRL's trainers, in this whole process, take log-probabilities from our fused head."""
    try:
        version = metadata.version("trl")
    except metadata.PackageNotFoundError:
        version = "none"
    if not version.startswith(_VERSION):
        raise RuntimeError(f"patch_trl needs TRL {_VERSION}x, got {version}: pip install 'trl=={_VERSION}*'")
    utils: Any = import_module("trl.trainer.utils")
    if not isinstance(utils._ChunkedLogProbFunction, _Head):
        utils._ChunkedLogProbFunction = _Head(utils._ChunkedLogProbFunction)


def unpatch_trl() -> None:
    utils: Any = import_module("trl.trainer.utils")
    if isinstance(utils._ChunkedLogProbFunction, _Head):
        utils._ChunkedLogProbFunction = utils._ChunkedLogProbFunction.original


class _Head:
    def __init__(self, original: Any) -> None:
        self.original = original

    def apply(self, *args: Any) -> Any:
        hidden, weight, bias, tokens, temperature, _, softcap, logit_scale, outputs, *restrictions = args
        # ZeRO-3 takes a parameter away before backward, and only TRL's function fetches it again.
        sharded = hasattr(weight, "ds_id") or is_dtensor(weight)
        mixed = autocast_dtype(weight) != autocast_dtype(hidden)
        if sharded or mixed or any(x is not None for x in restrictions) or not set(outputs) <= _OUTPUTS:
            return self.original.apply(*args)
        hidden, weight, bias, settings = head.prepare(hidden, weight, bias, None, None, False)
        extra = "entropy and predictions" if "is_top1" in outputs else "entropy" * ("entropy" in outputs)
        objective = per_token(
            hidden, len(weight), tokens, transforms(-100, logit_scale, softcap, temperature), extra, Shard()
        )
        losses, _, found = linear.apply(hidden, weight, bias, objective, settings)
        if "is_top1" not in outputs:
            return -losses, found if extra else None, None, None, None, None
        entropy = _Logged.apply(found[:, 0], losses) if "entropy" in outputs else None
        return -losses, entropy, None, None, found[:, 1] == tokens, None


class _Logged(torch.autograd.Function):
    """Beside predictions the entropy has no gradient, which must not pass for a gradient of 0."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, losses: Tensor) -> Tensor:
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("under patch_trl, the entropy is not differentiable when is_top1 is asked for too")
