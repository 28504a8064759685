"""Hands plain attention to PyTorch, whose cuDNN and FlashAttention kernels are faster than Triton's."""

from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.ops.attention import plans
from rooftile.ops.attention.reach import Reach
from rooftile.runtime import backends, layout, operators
from rooftile.runtime.devices import is_capturing, profile_for

_warm_calls: set[tuple[object, ...]] = set()


def serves(q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> bool:
    """Whether PyTorch is sure to pick a fused kernel. Otherwise it might materialise all the scores."""
    if reach.bounds is not None or reach.present is not None or (reach.window or q.shape[2]) < q.shape[2]:
        return False
    if not q.is_cuda or q.itemsize != 2 or q.shape[2] == 1 or q.shape[3] != v.shape[3]:
        return False
    return q.shape[3] <= _widest(q.device) and _is_aligned(q) and _is_aligned(k) and _is_aligned(v) and may_run(q, k)


def may_run(q: Tensor, k: Tensor) -> bool:
    """Whether PyTorch's kernel may run now. Ask last, because a yes counts as a run.

    cuDNN allocates when it is first used, which breaks a CUDA graph's capture. A user's warm-up may not have reached
    it, since small layers and shared prefixes run our own kernel. So in a capture it only repeats an earlier call.
    """
    if torch.compiler.is_compiling():
        return True
    call = q.device, q.dtype, q.shape, k.shape, torch.is_grad_enabled()
    if not is_capturing(q.device):
        _warm_calls.add(call)
    return call in _warm_calls


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """Call `scaled_dot_product_attention`, working around a bug in its cuDNN backward.

    PyTorch reuses cuDNN's cached backward plan whatever the incoming gradient's strides, and then returns wrong
    gradients. So we give every incoming gradient the output's strides. A dropout of -0.0 drops nothing, but it keeps
    our cached plans apart from those of other callers, whose strides we cannot know.
    """
    output = F.scaled_dot_product_attention(q, k, v, None, -0.0, causal, scale=scale, enable_gqa=True)
    if not output.requires_grad:
        return output
    if torch.compiler.is_compiling():
        return cast(Tensor, _CopiedUpstream.apply(output))
    cast(Any, output.grad_fn).register_prehook(partial(_with_strides, output.stride()))
    return output


class _CopiedUpstream(torch.autograd.Function):
    """Copies the incoming gradient to the output's layout, by a custom operator that a compiler cannot remove."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.save_for_backward(output)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _copy_like(grad, ctx.saved_tensors[0])


@operators.define("copy_like", lambda grad, output: torch.empty_like(output))
def _copy_like(grad: Tensor, output: Tensor) -> Tensor:
    return torch.empty_like(output).copy_(grad)


def _with_strides(strides: tuple[int, ...], upstreams: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    grad, *rest = upstreams
    if grad is None or (grad.stride() == strides and _is_aligned(grad)):
        return None
    return grad.new_empty_strided(grad.shape, strides).copy_(grad), *rest


@backends.constant
def _widest(device: torch.device) -> int:
    # The backward passes of PyTorch's fused kernels are not deterministic.
    if torch.are_deterministic_algorithms_enabled() or not torch.backends.cuda.flash_sdp_enabled():
        return 0
    return plans.TUNING.tiles(profile_for(device), "triton").vendor_channels


def _is_aligned(x: Tensor) -> bool:
    """Whether `x` suits 16-byte loads. A compiled graph aligns addresses itself, so there only the channels matter."""
    if torch.compiler.is_compiling():
        return x.stride(3) == 1 and x.shape[3] % 8 == 0
    return x.stride(3) == 1 and layout.vector(int(x.storage_offset()), x.shape[3], *x.stride()[:3]) > 1
