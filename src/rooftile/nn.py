"""Thin `torch.nn.Module` wrappers around rooftile's functions."""

from typing import Any, Self

import torch
from torch import Tensor

from rooftile.ops.cross_entropy.arguments import CrossEntropyResult
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.ops.divergence.linear import linear_divergence
from rooftile.ops.divergence.op import divergence
from rooftile.ops.divergence.result import DivergenceResult
from rooftile.ops.fp8 import scaling
from rooftile.ops.fp8.linear import fp8_linear
from rooftile.ops.glu.op import swiglu
from rooftile.ops.grpo.objective import GRPOResult
from rooftile.ops.grpo.op import grpo_loss
from rooftile.ops.norm.op import add_rms_norm, dyt, poly_norm, rms_norm
from rooftile.ops.tvd.op import tvd

_Device = torch.device | str | None


class _RMSNorm(torch.nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        offset: float = 0.0,
        casting: str = "llama",
        elementwise_affine: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps, self.offset, self.casting = hidden_size, eps, offset, casting
        self.weight = _parameter(hidden_size, device, dtype) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.offset)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, offset={self.offset}, casting={self.casting!r}"


class RMSNorm(_RMSNorm):
    """`rms_norm` with its weight, which starts so that weight + offset is 1."""

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.weight, self.eps, offset=self.offset, casting=self.casting)


class AddRMSNorm(_RMSNorm):
    """`add_rms_norm` with its weight. Returns the norm and the sum."""

    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return add_rms_norm(input, residual, self.weight, self.eps, offset=self.offset, casting=self.casting)


class DyT(torch.nn.Module):
    """`dyt` with its parameters `alpha`, `weight` and `bias`."""

    def __init__(
        self,
        hidden_size: int,
        init_alpha: float = 0.5,
        *,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.init_alpha = init_alpha
        self.alpha, self.weight = _parameter(1, device, dtype), _parameter(hidden_size, device, dtype)
        self.bias = _parameter(hidden_size, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.alpha, self.init_alpha)
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return dyt(input, self.alpha, self.weight, self.bias)


class PolyNorm(torch.nn.Module):
    """`poly_norm` with its three weights, which start at a third each, and its bias."""

    def __init__(
        self, eps: float = 1e-6, *, bias: bool = True, device: _Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.eps, self.weight = eps, _parameter(3, device, dtype)
        self.bias = _parameter(1, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 1 / 3)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return poly_norm(input, self.weight, self.bias, self.eps)


class SwiGLUMLP(torch.nn.Module):
    """Llama's MLP, with the same state dict."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.down_proj(swiglu(self.gate_proj(input), self.up_proj(input)))
        return output


class Fp8Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with its arguments and state dict, through `fp8_linear`."""

    #: The default for a layer that was pickled without a recipe.
    recipe = scaling.DEFAULT

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: _Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: scaling.Fp8Recipe | str = "tensor",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = scaling.checked("recipe", recipe)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, recipe: scaling.Fp8Recipe | str = "tensor") -> Self:
        """Return a layer that shares the parameters of `linear`, so that tied weights and optimizers keep working."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        layer = cls(linear.in_features, linear.out_features, device="meta", recipe=recipe)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias, recipe=self.recipe)


class _Loss(torch.nn.Module):
    """Holds a function's keywords. A call may add to them or override them."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__()
        for name in options.keys() - function.__kwdefaults__.keys():
            raise TypeError(f"{type(self).__name__} takes the keywords of {function.__name__}, got {name!r}")
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class CrossEntropyLoss(_Loss):
    """`cross_entropy` with its keywords bound. Class weights are a buffer, as in `torch.nn.CrossEntropyLoss`."""

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(cross_entropy, options)
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Tensor | CrossEntropyResult:
        return cross_entropy(input, target, **{"weight": self.weight, **self.options, **options})


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` with its keywords bound. The head stays with the model, which may have tied it."""

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(linear_cross_entropy, options)
        self.register_buffer("weight", weight)

    def forward(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
    ) -> Tensor | CrossEntropyResult:
        return linear_cross_entropy(input, linear_weight, target, **{"weight": self.weight, **self.options, **options})


class GRPOLoss(_Loss):
    """`grpo_loss` with its keywords bound."""

    def __init__(self, **options: Any) -> None:
        super().__init__(grpo_loss, options)

    def forward(
        self, logits: Tensor, tokens: Tensor, advantages: Tensor, mask: Tensor | None = None, **options: Any
    ) -> GRPOResult:
        return grpo_loss(logits, tokens, advantages, mask, **{**self.options, **options})


class DivergenceLoss(_Loss):
    """`divergence` with its keywords bound."""

    def __init__(self, **options: Any) -> None:
        super().__init__(divergence, options)

    def forward(
        self, student_logits: Tensor, teacher_logits: Tensor, mask: Tensor | None = None, **options: Any
    ) -> Tensor | DivergenceResult:
        return divergence(student_logits, teacher_logits, mask, **{**self.options, **options})


class LinearDivergenceLoss(_Loss):
    """`linear_divergence` with its keywords bound."""

    def __init__(self, **options: Any) -> None:
        super().__init__(linear_divergence, options)

    def forward(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor | DivergenceResult:
        heads = student_hidden, student_weight, teacher_hidden, teacher_weight
        return linear_divergence(*heads, mask, **{**self.options, **options})


class TVDLoss(_Loss):
    """`tvd` with its keywords bound."""

    def __init__(self, **options: Any) -> None:
        super().__init__(tvd, options)

    def forward(self, p: Tensor, q: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        return tvd(p, q, labels, **{**self.options, **options})


def _parameter(size: int, device: _Device, dtype: torch.dtype | None) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
