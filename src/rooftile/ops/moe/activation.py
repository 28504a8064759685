"""What an expert does between its two projections."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.runtime import checks

Function = Literal["silu", "gelu_tanh", "relu_squared"]
FUNCTIONS: tuple[Function, ...] = "silu", "gelu_tanh", "relu_squared"


class ExpertActivation(NamedTuple):
    """An expert's activation: `function(alpha * gate) / alpha * (up + up_offset)`.

    GPT-OSS uses `ExpertActivation(alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    function: Function = "silu"
    #: If False, the first projection gives only the gate, and the factor `up + up_offset` is left out.
    gated: bool = True
    alpha: float = 1.0
    #: If set, the gate is first clamped to at most `limit`, and `up` to [-limit, limit].
    limit: float | None = None
    up_offset: float = 0.0


class Gating(NamedTuple):
    activation: ExpertActivation
    #: Whether the columns of gate and up alternate. Otherwise the gate has the first half.
    interleaved: bool

    @property
    def parts(self) -> int:
        """The count of input columns for each output column."""
        return 2 if self.activation.gated else 1


def checked(activation: str | ExpertActivation, interleaved: bool) -> Gating:
    if not isinstance(activation, ExpertActivation):
        if activation not in ("swiglu", "geglu"):
            raise ValueError(f"activation must be 'swiglu', 'geglu' or an ExpertActivation, got {activation!r}")
        activation = ExpertActivation("silu" if activation == "swiglu" else "gelu_tanh")
    function, gated, alpha, limit, up_offset = activation
    checks.one_of("the activation's function", function, FUNCTIONS)
    if not gated and (interleaved or up_offset):
        raise ValueError("interleaved and up_offset need a gated activation")
    limit = None if limit is None else checks.number("limit", limit, 0)
    alpha, up_offset = checks.divisor("alpha", alpha), checks.number("up_offset", up_offset)
    return Gating(ExpertActivation(function, bool(gated), alpha, limit, up_offset), bool(interleaved))


def apply(x: Tensor, gating: Gating) -> Tensor:
    """Apply the activation in plain differentiable PyTorch, in x's dtype."""
    gate, up = split(x, gating)
    result = of_gate(gate, gating.activation)
    return result if up is None else result * of_up(up, gating.activation)


def split(x: Tensor, gating: Gating) -> tuple[Tensor, Tensor | None]:
    if not gating.activation.gated:
        return x, None
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if gating.interleaved else (x[..., :half], x[..., half:])


def of_gate(gate: Tensor, activation: ExpertActivation) -> Tensor:
    function, _, alpha, limit, _ = activation
    gate = alpha * (gate if limit is None else gate.clamp(max=limit))
    if function == "relu_squared":
        return torch.relu(gate).square() / alpha
    return (F.silu(gate) if function == "silu" else F.gelu(gate, approximate="tanh")) / alpha


def of_up(up: Tensor, activation: ExpertActivation) -> Tensor:
    limit = activation.limit
    return (up if limit is None else up.clamp(-limit, limit)) + activation.up_offset
