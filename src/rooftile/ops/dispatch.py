"""The table of ops and their back ends. A call, `backend_for` and `rooftile info` all read it.

torch.compile traces `select`, so it stays plain Python.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rooftile.ops.adamw import plans as adamw
from rooftile.ops.attention import plans as attention
from rooftile.ops.convolution import plans as convolution
from rooftile.ops.cross_entropy import plans as cross_entropy
from rooftile.ops.decoding import plans as decoding
from rooftile.ops.divergence import plans as divergence
from rooftile.ops.fp8 import plans as fp8
from rooftile.ops.glu import plans as glu
from rooftile.ops.group_norm import plans as group_norm
from rooftile.ops.grpo import plans as grpo
from rooftile.ops.head import plans as head
from rooftile.ops.lora import plans as lora
from rooftile.ops.moe import plans as moe
from rooftile.ops.neighborhood import plans as neighborhood
from rooftile.ops.norm import plans as norm
from rooftile.ops.rope import plans as rope
from rooftile.ops.softmax import plans as softmax
from rooftile.ops.tvd import plans as tvd
from rooftile.runtime import backends, checks
from rooftile.runtime.backends import Backend, Language
from rooftile.runtime.devices import profile_for
from rooftile.runtime.family import Family
from rooftile.runtime.profiles import Profile
from rooftile.runtime.tiling import Tuning

T = TypeVar("T")
_KERNEL_DEVICES = "cuda", "npu", "xpu"


def _family(folder: str, tuning: Tuning[T], *languages: Language) -> Family[T]:
    return Family(tuning, {language: f"rooftile.ops.{folder}.{language}" for language in languages})


ACTIVATION = _family("activation", glu.TUNING, "triton")
ADAMW = _family("adamw", adamw.TUNING, "triton")
ATTENTION = _family("attention", attention.TUNING, "triton")
CONVOLUTION = _family("convolution", convolution.TUNING, "triton")
CROSS_ENTROPY = _family("cross_entropy", cross_entropy.TUNING, "triton", "cutile")
DECODING = _family("decoding", decoding.TUNING, "triton")
DIVERGENCE = _family("divergence", divergence.TUNING, "triton")
FP8 = _family("fp8", fp8.TUNING, "triton")
GLU = _family("glu", glu.TUNING, "triton", "cutile")
GROUP_NORM = _family("group_norm", group_norm.TUNING, "triton")
GRPO = _family("grpo", grpo.TUNING, "triton", "cutile")
HEAD = _family("head", head.TUNING, "triton", "cutile")
LAYER_NORM = _family("layer_norm", norm.LAYER_TUNING, "triton")
LORA = _family("lora", lora.TUNING, "triton")
MOE = _family("moe", moe.TUNING, "triton")
NEIGHBORHOOD = _family("neighborhood", neighborhood.TUNING, "triton")
NORM = _family("norm", norm.TUNING, "triton", "cutile")
ROPE = _family("rope", rope.TUNING, "triton")
SOFTMAX = _family("softmax", softmax.TUNING, "triton", "cutile")
TVD = _family("tvd", tvd.TUNING, "triton", "cutile")


class Choice(NamedTuple):
    backend: Backend
    reason: str


class Op(NamedTuple):
    family: Family[Any]
    #: Returns the reason why the op's kernels do not run under a profile, or "" if they do.
    obstacle: Callable[[Profile], str] | None = None


OPS = {
    "adamw": Op(ADAMW, adamw.obstacle),
    "add_layer_norm": Op(LAYER_NORM),
    "add_rms_norm": Op(NORM),
    "amax": Op(FP8),
    "attention": Op(ATTENTION, attention.obstacle),
    "causal_conv1d": Op(CONVOLUTION),
    "cross_entropy": Op(CROSS_ENTROPY),
    "decode": Op(DECODING, decoding.obstacle),
    "divergence": Op(DIVERGENCE),
    "dyt": Op(NORM),
    "fp8_linear": Op(FP8),
    "gated_rms_norm": Op(LAYER_NORM),
    "geglu": Op(GLU),
    "group_norm": Op(GROUP_NORM),
    "grouped_linear": Op(MOE, attention.obstacle),
    "grpo_loss": Op(GRPO),
    "layer_norm": Op(LAYER_NORM),
    "linear_cross_entropy": Op(CROSS_ENTROPY),
    "linear_divergence": Op(DIVERGENCE),
    "linear_grpo_loss": Op(GRPO),
    "linear_token_logprobs": Op(CROSS_ENTROPY),
    "linear_tvd": Op(DIVERGENCE),
    "log_softmax": Op(SOFTMAX),
    "lora_linear": Op(LORA, lora.obstacle),
    "moe": Op(MOE, attention.obstacle),
    "neighborhood_attention": Op(NEIGHBORHOOD, attention.obstacle),
    "poly_norm": Op(NORM),
    "quantize_fp8": Op(FP8),
    "relu_squared": Op(ACTIVATION),
    "rms_norm": Op(NORM),
    "rope": Op(ROPE),
    "softmax": Op(SOFTMAX),
    "swiglu": Op(GLU),
    "token_logprobs": Op(CROSS_ENTROPY),
    "tvd": Op(TVD),
}


def backend_for(op_name: str, device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """Name the back end that runs this op on such tensors. `rms_norm` with a gate is "gated_rms_norm"."""
    checks.one_of("op_name", op_name, list(OPS))
    return explain(op_name, torch.device(device), dtype).backend


def select(op_name: str, input: Tensor, *others: Tensor | None) -> Backend:
    """Choose the back end for a call on these tensors."""
    dtype = input.dtype
    for other in others:
        if other is not None and other.dtype == torch.float64:
            dtype = other.dtype
    return _choose(op_name, input.device, dtype)[0]


def is_declined(op_name: str, input: Tensor) -> bool:
    """Whether the device's profile declines this op, where another op's kernels would run."""
    return select(op_name, input) == "torch" and select("rms_norm", input) != "torch"


def explain(op_name: str, device: torch.device, dtype: torch.dtype) -> Choice:
    return Choice(*_choose(op_name, device, dtype))


def _choose(op_name: str, device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    name, kind = backends.requested(device), device.type
    if name == "torch":
        return "torch", "chosen by name"
    if dtype == torch.float64:
        return "torch", "the kernels compute in fp32, and the input is fp64"
    if not (backends.is_interpreted(name) if kind == "cpu" else kind in _KERNEL_DEVICES):
        return "torch", f"no kernels run on {kind} tensors"
    language: Language = "cutile" if name == "cutile" else "triton"
    refusal = why_unsupported(op_name, language, device)
    if not refusal:
        return language, "the default on an accelerator" if name == "auto" else "chosen by name"
    last_refusal = why_unsupported(op_name, "triton", device)
    return ("torch", last_refusal) if last_refusal else ("triton", f"{name} was chosen, but {refusal}")


@backends.constant
def why_unsupported(op_name: str, language: Language, device: torch.device) -> str:
    """Say why an op's kernels in this language cannot run on this device, or return "" if they can."""
    family, obstacle = OPS[op_name]
    if not backends.HAS_TRITON:
        return "Triton is not installed"
    if language not in family.modules:
        return "this op has no cuTile kernel"
    reason = obstacle(profile_for(device)) if obstacle else ""
    return reason and f"the {profile_for(device).name} profile declines it: {reason}"
