"""Running one decoder layer from its spec."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.checkpointing import replay
from rooftile.layer.mlp import Mlp, run_mlp
from rooftile.layer.recurrent.mixers import History, Mixer, run_mixer
from rooftile.layer.spec import Attention, Branch, Dropout, Injection, LayerSpec, Norm, Opaque, Rotation
from rooftile.ops.activation.op import activate
from rooftile.ops.attention import op as attention
from rooftile.ops.attention import vendor
from rooftile.ops.attention.reach import Reach
from rooftile.ops.layer_norm.op import add_layer_norm, layer_norm
from rooftile.ops.linear.op import project
from rooftile.ops.linear.projection import Projection
from rooftile.ops.norm.op import norm_of_stream, rms_norm
from rooftile.ops.rope import launches, normed
from rooftile.ops.rope.op import rope
from rooftile.runtime import library

#: A function from q, k and v as (batch, heads, length, channels) to the output as (batch, length, heads, channels).
Core = Callable[[Tensor, Tensor, Tensor], Tensor]


class Context(NamedTuple):
    """The inputs of a layer's call other than the hidden states."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    rotation: Rotation | None = None
    #: The attention pattern for our kernel, or a function that computes attention in the kernel's place.
    keys: Reach | Core | None = None
    #: Whether the rows need only a causal mask, and the model would have given them to PyTorch's attention.
    plain: bool = False
    #: The indices of the only tokens whose results will be read. The layer returns zeros for the others.
    wanted: Tensor | None = None
    #: The keys and values of an earlier layer, or a function that stores this layer's for later layers.
    shared: tuple[Tensor, Tensor] | Callable[[Tensor, Tensor], None] | None = None
    #: For a recurrent mixer: what knows each token's earlier tokens, and which tokens are not padding.
    history: History | None = None
    present: Tensor | None = None
    #: Gemma 4's per-layer input, which the spec's `Injection` takes.
    injected: Tensor | None = None


def run_layer(spec: LayerSpec, context: Context, hidden: Tensor) -> Tensor:
    """Run the layer. The mixer's residual addition is fused into the following norm's kernel where possible."""
    normalized, hidden = _enter(spec.mixer, hidden, None)
    mixed = _run_branch(spec.mixer, context, normalized)
    shape, (normalized, hidden) = hidden.shape, _enter(spec.feed_forward, _wanted(context, hidden), mixed)
    output = hidden + _run_branch(spec.feed_forward, context, normalized)
    if spec.injection is not None:
        output = output + _inject(spec.injection, context, output)
    output = output if spec.scale is None else output.mul_(spec.scale)
    if context.wanted is None:
        return output
    rows = output.new_zeros(shape[:2].numel(), shape[2])
    return library.reshape_unshared(rows.index_copy_(0, context.wanted, output[0]), shape)


def _inject(spec: Injection, context: Context, hidden: Tensor) -> Tensor:
    assert context.injected is not None
    (gate,) = project(hidden, [spec.gate])
    gate = spec.activation(gate) if callable(spec.activation) else activate(gate, spec.activation)
    return normalize(spec.norm, project(gate * _wanted(context, context.injected), [spec.output])[0])


def _wanted(context: Context, x: Tensor) -> Tensor:
    return x if context.wanted is None else x.flatten(0, 1).index_select(0, context.wanted)[None]


def _enter(branch: Branch, hidden: Tensor, pending: Tensor | None) -> tuple[Tensor, Tensor]:
    """Add the previous branch's output (`pending`) to the hidden states. Return this branch's input, and that sum."""
    norm = branch.before
    if pending is not None and not (isinstance(norm, Norm) and _adds_in_kernel(hidden, pending)):
        hidden, pending = hidden + pending, None
    if not isinstance(norm, Norm):
        return hidden if norm is None else norm(hidden), hidden
    if norm.op == "rms_norm":
        dtype = library.autocast_dtype(hidden) if _casts_its_input(branch.body) else None
        return norm_of_stream(hidden, pending, norm.weight, norm.eps, norm.offset, norm.casting, dtype)
    if pending is None:
        return normalize(norm, hidden), hidden
    with _autocast_of(norm, hidden):
        return add_layer_norm(hidden, pending, _shifted_weight(norm), norm.bias, norm.eps)


def _adds_in_kernel(hidden: Tensor, pending: Tensor) -> bool:
    same = type(pending) is type(hidden) and pending.shape == hidden.shape and pending.device == hidden.device
    return same and torch.promote_types(hidden.dtype, pending.dtype) == hidden.dtype


def _casts_its_input(body: Attention | Mixer | Mlp | Opaque) -> bool:
    """Whether the body reads its input only in autocast's dtype, so that the norm can write that dtype directly."""
    layers = body.qkv if isinstance(body, Attention) else body.layers[:-1] if isinstance(body, Mlp) else [body]
    return all(isinstance(x, Projection) and x.recipe is None for x in layers)


def _run_branch(branch: Branch, context: Context, x: Tensor) -> Tensor:
    body = branch.body
    if isinstance(body, Attention):
        x = run_attention(body, context, x)
    elif isinstance(body, Mixer):
        assert context.history is not None
        x = _wanted(context, run_mixer(body, context.history, context.present, x))
    else:
        x = run_mlp(body, x) if isinstance(body, Mlp) else body(x)
    for step in branch.after:
        x = F.dropout(x, step.share) if isinstance(step, Dropout) else normalize(step, x)
    return x if branch.scale == 1 else x * branch.scale


def normalize(norm: Norm | Opaque, x: Tensor) -> Tensor:
    if not isinstance(norm, Norm):
        return norm(x)
    if norm.op == "rms_norm":
        return rms_norm(x, norm.weight, norm.eps, offset=norm.offset, casting=norm.casting)
    with _autocast_of(norm, x):
        return layer_norm(x, _shifted_weight(norm), norm.bias, norm.eps)


def _shifted_weight(norm: Norm) -> Tensor | None:
    return norm.weight.float() + norm.offset if norm.weight is not None and norm.offset else norm.weight


def _autocast_of(norm: Norm, x: Tensor) -> torch.autocast | nullcontext[None]:
    return nullcontext() if norm.widens or x.is_meta else torch.autocast(x.device.type, enabled=False)


def run_attention(spec: Attention, context: Context, x: Tensor) -> Tensor:
    projected, keys, shared = project(x, spec.qkv), context.keys, context.shared
    if isinstance(shared, tuple):
        # RoPE's kernel takes keys too, so one head of q stands in for them.
        q, _ = _rotated(spec, context, projected[0], projected[0][..., : spec.channels].detach())
        k, v = shared[0].to(x.device), shared[1].to(x.device)
    else:
        q, k, v = (*projected[:2], projected[-1]) if len(projected) > 1 else projected[0].split(list(spec.widths), -1)
        if spec.gated:
            q, gate = torch.unflatten(q, 2, (-1, 2, spec.channels)).unbind(3)
        q, k = _rotated(spec, context, q.flatten(2), k)
        v = _normalized_heads(spec, spec.norms[2], v) if spec.norms[2:] else _heads(v, spec.channels)
        if shared is not None:
            shared(k, v)
    assert keys is not None
    output = _attend(spec, keys, context.plain, q, k, v) if isinstance(keys, Reach) else keys(q, k, v)
    output = output * gate.sigmoid() if spec.gated else output
    return project(_wanted(context, output.flatten(2)).contiguous(), [spec.output])[0]


def _heads(x: Tensor, channels: int) -> Tensor:
    return torch.unflatten(x, 2, (-1, channels)).transpose(1, 2)


def _rotated(spec: Attention, context: Context, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Return the heads of q and k, after their norms and RoPE."""
    (cos, sin, rotation, keys, *_), channels = context, spec.channels
    if cos is not None and sin is not None and (joined := _joined_norms(spec, rotation, cos, q)) is not None:
        heads = launches.NormedHeads(_heads(q, channels), _heads(k, channels), *joined[:2])
        return normed.normed_rope(heads, cos, sin, joined[2], q.dtype if isinstance(keys, Reach) else None)
    if spec.norms:
        q, k = (_normalized_heads(spec, norm, x) for norm, x in zip(spec.norms, (q, k), strict=False))
    else:
        q, k = _heads(q, channels), _heads(k, channels)
    if rotation is None or cos is None or sin is None:
        return q, k
    if rotation.tables == "first half":
        cos, sin = cos[..., : cos.shape[2] // 2], sin[..., : sin.shape[2] // 2]
    return rope(q, k, cos, sin, interleaved=rotation.interleaved, half_tables=rotation.tables != "channels")


def _normalized_heads(spec: Attention, norm: Norm | Opaque, x: Tensor) -> Tensor:
    if spec.norm_input == "all heads":
        return _heads(normalize(norm, x), spec.channels)
    if spec.norm_input == "head, token" and not isinstance(norm, Norm):
        return norm(_heads(x, spec.channels))
    return normalize(norm, x.unflatten(2, (-1, spec.channels))).transpose(1, 2)


def _joined_norms(
    spec: Attention, rotation: Rotation | None, cos: Tensor, q: Tensor
) -> tuple[Tensor, Tensor, launches.HeadNorm] | None:
    """Return the weights and options of the q and k norms, if those norms can be fused into RoPE's kernel."""
    if not spec.norms or spec.norm_input == "all heads" or rotation is None or rotation.tables != "channels":
        return None
    first, second = spec.norms[:2]
    if not (isinstance(first, Norm) and isinstance(second, Norm) and first.op == second.op == "rms_norm"):
        return None
    options, theirs = ((x.eps, x.offset, x.casting) for x in (first, second))
    if first.weight is None or second.weight is None or options != theirs or rotation.interleaved:
        return None
    whole_heads = cos.shape[2] == spec.channels <= normed.MAX_CHANNELS and type(q) is Tensor and q.numel() > 0
    return (first.weight, second.weight, launches.HeadNorm(*options)) if whole_heads and not cos.requires_grad else None


def _attend(spec: Attention, reach: Reach, plain: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = library.autocast(q), library.autocast(k), library.autocast(v)
    q, k = library.cast(q, v.dtype), library.cast(k, v.dtype)
    with replay.attention_kept():
        if plain and replay.leaves_attention_to_pytorch(q) and vendor.may_run(q, k):
            return vendor.attend(q, k, v, True, spec.scale).transpose(1, 2)
        return attention.attend((q, k, v), spec.sinks, reach, spec.scale, spec.softcap).transpose(1, 2)
