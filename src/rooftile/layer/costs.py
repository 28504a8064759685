"""Estimating a layer's activation memory, and choosing the least recomputation under which all the layers fit."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rooftile.layer import step
from rooftile.layer.keeping import Level
from rooftile.layer.mlp import Mlp
from rooftile.layer.spec import Attention, LayerSpec, projections
from rooftile.ops import dispatch
from rooftile.runtime import library

# The estimates are scaled by this, because they leave out small tensors such as each row's statistics.
_SLACK = 1.1
# On the `torch` back end, the norms, RoPE and the activation also save intermediate values in fp32: about this many
# bytes for each element.
_TORCH_BYTES = 8


class Cost(NamedTuple):
    """The bytes that one layer keeps at each checkpointing level, and its backward's temporary bytes (`working`)."""

    all: float
    mlp: float
    layers: float
    inputs: float
    working: float
    offload: float = 0.0


def counted(spec: LayerSpec, tokens: int, like: Tensor) -> Cost:
    """Compute a layer's cost from its spec. The spec must be closed, and the layer must run our attention."""
    attention, mlp = spec.mixer.body, spec.feed_forward.body
    assert isinstance(attention, Attention) and isinstance(mlp, Mlp)
    linears, count = projections(spec), len(attention.qkv)
    down = linears[count + len(mlp.layers)]
    hidden, heads, inner = linears[count].outputs, linears[count].inputs, down.inputs
    qkv = sum(x.outputs for x in linears[:count])
    dtype = library.autocast_dtype(like)
    narrow, stream, steps = dtype.itemsize, hidden * like.itemsize, len(spec.mixer.after + spec.feed_forward.after)

    cheap = narrow * (2 * hidden + inner * down.weight.requires_grad + qkv * bool(attention.norms))
    adapters = sum(narrow * len(x.adapter.a) + x.inputs * bool(x.adapter.dropout) for x in linears if x.adapter)
    costly = (2 + steps) * stream + narrow * (qkv + heads * (1 + 3 * attention.gated) + 2 * inner) + adapters
    # A layer's own input and the keys and values that it leaves stay on the device at every level. The model makes
    # that input from a few more tensors of its size.
    always = tokens * narrow * (qkv - heads) * (attention.shares == "leaves")
    if spec.injection is not None:
        costly += 2 * stream + 3 * narrow * linears[-1].inputs
        always += tokens * 5 * like.itemsize * linears[-1].inputs
    if dispatch.select(mlp.op, like) == "torch":
        cheap, costly = 0, cheap + costly + _TORCH_BYTES * ((3 + steps) * hidden + 3 * qkv + 2 * inner)
    cast = [x.weight for x in linears if x.quantization is None and x.weight.dtype != dtype]
    casts = sum(x.numel() * narrow for x in cast if x.requires_grad)
    everything = _SLACK * tokens * (cheap + costly) + casts
    kept = _SLACK * tokens * (stream + narrow * (heads + hidden * bool(steps)))
    # Backward also holds a few weights that have been cast or dequantised, and their gradients.
    copies = 12 if any(x.weight.requires_grad for x in linears) else 6 * any(x.weight.dtype != dtype for x in linears)
    working = 1.75 * everything + copies * max(x.inputs * x.outputs for x in linears)
    # Only a trainer's step keeps the casts of frozen weights.
    leased = sum(x.numel() * narrow for x in cast if not x.requires_grad) if step.current() else 0
    levels = everything + leased, everything - tokens * cheap, kept, tokens * stream
    return Cost._make([*(always + x for x in levels), working, always])


def measured(saved_bytes: float, input_bytes: int) -> Cost:
    """Estimate a layer's cost from the bytes that it was seen to save.

    Attention's output may be twice as wide as the layer's input.
    """
    return Cost(saved_bytes, saved_bytes, min(saved_bytes, 4.5 * input_bytes), input_bytes, 2 * saved_bytes)


def kept_bytes(costs: Sequence[Cost], levels: Sequence[Level]) -> float:
    return float(sum(getattr(cost, level) for cost, level in zip(costs, levels, strict=True)))


def levels_within(costs: Sequence[Cost], room: float, leanest: Level) -> list[Level]:
    """Choose each layer's checkpointing level, so that the kept tensors fit in `room` bytes.

    The first layers are the first to recompute, since they hold their tensors the longest.
    """
    levels: list[Level] = ["all"] * len(costs)
    excess = kept_bytes(costs, levels) - room
    ladder: tuple[Level, ...] = "mlp", "layers", "inputs", leanest
    for level in ladder:
        for i, cost in enumerate(costs):
            if excess > 0 and (gain := getattr(cost, levels[i]) - getattr(cost, level)) > 0:
                levels[i], excess = level, excess - gain
    return levels
