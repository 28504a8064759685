"""A layer's spec: named tuples of tensors and settings that describe what a decoder layer computes.

Any piece may instead be opaque: a function, usually a module, that the engine simply calls. A spec with no opaque piece
is called closed. It refers to no module, so later changes to the model's modules do not affect what it computes.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rooftile.layer.mlp import Mlp
from rooftile.layer.recurrent.mixers import Mixer
from rooftile.ops.activation.reference import Name
from rooftile.ops.linear.op import Linear
from rooftile.ops.linear.projection import Projection

Opaque = Callable[[Tensor], Tensor]
#: The layout of RoPE's cos and sin tables: an entry for each channel, an entry for each pair of channels, or an entry
#: for each pair in a table whose second half is unused.
Tables = Literal["channels", "pairs", "first half"]
#: The layout in which the q and k norms get their input: all heads as one vector, or one head at a time with the tokens
#: and the heads in this order.
NormInput = Literal["all heads", "token, head", "head, token"]


class Norm(NamedTuple):
    op: Literal["rms_norm", "layer_norm"]
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    #: The number that is added to the weight, and where an RMS norm rounds. `rms_norm` describes both.
    offset: float
    casting: str
    #: Whether a layer norm returns fp32 under autocast, as PyTorch's does.
    widens: bool = False


class Dropout(NamedTuple):
    share: float


class Rotation(NamedTuple):
    """How RoPE reads its tables, and pairs the channels."""

    tables: Tables
    interleaved: bool


class Attention(NamedTuple):
    #: The projections of q, k and v, or one that combines them. If there are two, k's projection also gives v. A layer
    #: that reads an earlier layer's keys and values has only q's.
    qkv: tuple[Linear, ...]
    output: Linear
    #: The widths of q, k and v in a combined projection, and the channels of one head.
    widths: tuple[int, ...]
    channels: int
    #: The norms of q and k, and perhaps of v, if there are any; and the shape in which they get their input.
    norms: tuple[Norm | Opaque, ...]
    norm_input: NormInput
    #: Whether q's projection gives each head a gate too, whose sigmoid multiplies that head's output.
    gated: bool = False
    #: Whether the layer leaves its keys and values for later layers, or reads those of an earlier layer.
    shares: Literal["leaves", "reads"] | None = None
    #: These three are the options of `rooftile.attention`. A function that replaces our kernel ignores them.
    scale: float = 1.0
    softcap: float | None = None
    sinks: Tensor | None = None


class Branch(NamedTuple):
    """`hidden + scale * after(body(before(hidden)))`."""

    before: Norm | Opaque | None
    body: Attention | Mixer | Mlp | Opaque
    after: tuple[Norm | Dropout | Opaque, ...]
    scale: float


class Injection(NamedTuple):
    """Gemma 4's third branch: `hidden + norm(output(activation(gate(hidden)) * the layer's own input))`."""

    gate: Linear
    activation: Name | Opaque
    output: Linear
    norm: Norm | Opaque


class LayerSpec(NamedTuple):
    mixer: Branch
    feed_forward: Branch
    injection: Injection | None = None
    #: A factor that multiplies the layer's output.
    scale: Tensor | None = None


def attends(spec: LayerSpec | None) -> bool:
    """Whether the engine runs the layer's attention, and not a recurrent mixer or a module in its place."""
    return spec is not None and isinstance(spec.mixer.body, Attention)


def has_dropout(spec: LayerSpec) -> bool:
    """Whether a closed spec has dropout after a branch or in an adapter. Dropout inside attention is not counted."""
    steps = [x for branch in spec[:2] for x in branch.after]
    return any(isinstance(x, Dropout) for x in steps) or any(x.adapter and x.adapter.dropout for x in projections(spec))


def projections(spec: LayerSpec) -> list[Projection]:
    """List the linear layers that the engine runs itself."""
    mixer, mlp = spec.mixer.body, spec.feed_forward.body
    layers = (*mixer.qkv, mixer.output) if isinstance(mixer, Attention) else ()
    layers += (*mixer.inputs, mixer.output) if isinstance(mixer, Mixer) else ()
    layers += mlp.layers if isinstance(mlp, Mlp) else ()
    layers += () if spec.injection is None else (spec.injection.gate, spec.injection.output)
    return [x for x in layers if isinstance(x, Projection)]


def is_closed(piece: Any) -> bool:
    """Whether a spec, or a piece of one, has no opaque piece."""
    if isinstance(piece, LayerSpec):
        return (
            is_closed(piece.mixer) and is_closed(piece.feed_forward) and not any(map(callable, piece.injection or ()))
        )
    if isinstance(piece, Branch):
        return is_closed(piece.body) and not any(map(callable, (piece.before, *piece.after)))
    if isinstance(piece, Attention):
        return not any(map(callable, (*piece.qkv, piece.output, *piece.norms)))
    if isinstance(piece, Mixer):
        return not any(map(callable, (*piece.inputs, *piece)))
    return isinstance(piece, Mlp) and not any(map(callable, piece.layers))
