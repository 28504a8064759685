"""Fused GPU kernels for training language models in PyTorch."""

from rooftile import nn, optim
from rooftile.integrations.transformers.loading import load_quantized_experts
from rooftile.integrations.transformers.patching import PatchReport, patch, unpatch
from rooftile.integrations.transformers.sampling import sample
from rooftile.integrations.trl.hooks import patch_trl, unpatch_trl
from rooftile.ops.activation.op import relu_squared
from rooftile.ops.attention.op import attention
from rooftile.ops.convolution.op import causal_conv1d
from rooftile.ops.cross_entropy.arguments import CrossEntropyResult
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.ops.dispatch import backend_for
from rooftile.ops.divergence.linear import linear_divergence, linear_tvd
from rooftile.ops.divergence.op import divergence
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.ops.fp8.linear import fp8_linear
from rooftile.ops.fp8.op import Fp8Tensor, amax, quantize_fp8
from rooftile.ops.fp8.scaling import Fp8Recipe
from rooftile.ops.glu.op import geglu, swiglu
from rooftile.ops.group_norm.op import group_norm
from rooftile.ops.grpo.linear import linear_grpo_loss
from rooftile.ops.grpo.objective import GRPOResult
from rooftile.ops.grpo.op import grpo_loss
from rooftile.ops.layer_norm.op import add_layer_norm, layer_norm
from rooftile.ops.logprobs.linear import linear_token_logprobs
from rooftile.ops.logprobs.op import token_logprobs
from rooftile.ops.logprobs.result import LogprobsResult
from rooftile.ops.lora.op import lora_linear
from rooftile.ops.moe.activation import ExpertActivation
from rooftile.ops.moe.linear import grouped_linear
from rooftile.ops.moe.op import moe
from rooftile.ops.neighborhood.op import neighborhood_attention
from rooftile.ops.norm.op import add_rms_norm, dyt, poly_norm, rms_norm
from rooftile.ops.preference.op import PreferenceResult, preference_loss
from rooftile.ops.rope.op import rope
from rooftile.ops.softmax.op import log_softmax, softmax
from rooftile.ops.softmax.override import override_torch
from rooftile.ops.tvd.op import tvd
from rooftile.runtime.backends import set_backend, use_backend
from rooftile.sampling.waves import SampleResult

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyResult",
    "DivergenceResult",
    "ExpertActivation",
    "Fp8Recipe",
    "Fp8Tensor",
    "GRPOResult",
    "LogprobsResult",
    "PatchReport",
    "PreferenceResult",
    "SampleResult",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "attention",
    "backend_for",
    "causal_conv1d",
    "cross_entropy",
    "divergence",
    "dyt",
    "fp8_linear",
    "geglu",
    "group_norm",
    "grouped_linear",
    "grpo_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_grpo_loss",
    "linear_token_logprobs",
    "linear_tvd",
    "load_quantized_experts",
    "log_softmax",
    "lora_linear",
    "moe",
    "neighborhood_attention",
    "nn",
    "optim",
    "override_torch",
    "patch",
    "patch_trl",
    "poly_norm",
    "preference_loss",
    "quantize_fp8",
    "relu_squared",
    "rms_norm",
    "rope",
    "sample",
    "set_backend",
    "softmax",
    "swiglu",
    "token_logprobs",
    "tvd",
    "unpatch",
    "unpatch_trl",
    "use_backend",
]
