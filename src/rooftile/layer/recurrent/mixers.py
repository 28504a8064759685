"""What a recurrent mixer computes around its convolution and its state."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.layer.recurrent.delta_rule import DeltaOperands
from rooftile.ops.linear.op import Linear, project
from rooftile.ops.norm.op import rms_norm
from rooftile.runtime import library


class Filter(NamedTuple):
    """A depthwise causal convolution. The weight is (channels, taps)."""

    weight: Tensor
    bias: Tensor | None
    silu: bool

    def split(self, widths: list[int]) -> list["Filter"]:
        biases = [None] * len(widths) if self.bias is None else self.bias.split(widths)
        return [Filter(*pair, self.silu) for pair in zip(self.weight.split(widths), biases, strict=True)]


class History(Protocol):
    """Runs the operations that depend on earlier tokens. All tensors are (batch, length, ...)."""

    def convolve(self, x: Tensor, filter: Filter) -> Tensor: ...

    def delta_rule(self, operands: DeltaOperands) -> Tensor: ...


class GatedConvolution(NamedTuple):
    """LFM2's mixer. Its one input projection gives a gate before the filter, a gate after it, and the values."""

    inputs: tuple[Linear, ...]
    filter: Filter
    output: Linear

    def run(self, history: History, x: Tensor) -> Tensor:
        before, after, values = project(x, self.inputs)[0].chunk(3, -1)
        return project(after * history.convolve(before * values, self.filter), [self.output])[0]


class Heads(NamedTuple):
    """The counts of a delta rule's heads, and the channels of each."""

    keys: int
    values: int
    key_channels: int
    value_channels: int


class GatedNorm(NamedTuple):
    """The arguments of an `rms_norm` that takes a gate."""

    weight: Tensor | None
    eps: float
    offset: float
    casting: str

    def run(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, offset=self.offset, casting=self.casting, gate=gate)


class GatedDelta(NamedTuple):
    """The mixer of Qwen3.5 and Qwen3-Next."""

    #: There are four projections: q, k and v together, the output's gate, the update's strength, and the time step. Or
    #: there are two, which combine the first pair and the second pair, with their outputs grouped by key head.
    inputs: tuple[Linear, ...]
    filter: Filter
    output: Linear
    heads: Heads
    #: Each value head's state decays at the rate `exp(log_rate) * softplus(time step + step_bias)`.
    log_rate: Tensor
    step_bias: Tensor
    #: A norm of (rows, value channels) that takes a gate.
    norm: GatedNorm | Callable[[Tensor, Tensor], Tensor]

    def run(self, history: History, x: Tensor) -> Tensor:
        *qkv, gate, strength, step = self._projected(x)
        # Convolving q, k and v separately leaves each one contiguous, as the delta rule needs.
        filters, channels = self.filter.split([y.shape[2] for y in qkv]), self.heads.value_channels
        q, k, v = (history.convolve(y, filter) for y, filter in zip(qkv, filters, strict=True))
        q, k = (torch.unflatten(y, 2, (self.heads.keys, -1)) for y in (q, k))
        decay = -library.widen(self.log_rate).exp() * F.softplus(library.widen(step) + self.step_bias)
        mixed = history.delta_rule(DeltaOperands(q, k, v.unflatten(2, (-1, channels)), decay, strength.sigmoid()))
        norm = self.norm if callable(self.norm) else self.norm.run
        normalized = norm(mixed.reshape(-1, channels), gate.reshape(-1, channels))
        return project(normalized.view(*x.shape[:2], -1), [self.output])[0]

    def _projected(self, x: Tensor) -> list[Tensor]:
        keys, values, key_channels, value_channels = self.heads
        widths, group = [keys * key_channels] * 2 + [values * value_channels], values // keys
        if len(self.inputs) == 4:
            (qkv, gate), small = project(x, self.inputs[:2]), project(x, self.inputs[2:])
            return [*qkv.split(widths, 2), gate, *small]
        large, both = (torch.unflatten(y, 2, (keys, -1)) for y in project(x, self.inputs))
        parts = *large.split([key_channels] * 2 + [group * value_channels] * 2, 3), *both.chunk(2, 3)
        return [y.flatten(2) for y in parts]


Mixer = GatedConvolution | GatedDelta


def run_mixer(mixer: Mixer, history: History, present: Tensor | None, x: Tensor) -> Tensor:
    """Run the mixer, with zeros in place of the tokens that are not `present`."""
    return mixer.run(history, x if present is None else (x * present[..., None].to(x.device)).to(x.dtype))
