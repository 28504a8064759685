"""A head's checked arguments."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rooftile.distributed.vocabulary import Shard
from rooftile.ops.fp8.scaling import Fp8Recipe
from rooftile.ops.lora import adapter
from rooftile.runtime import checks, library
from rooftile.runtime.backends import Backend


class Layer(NamedTuple):
    """The head's operands, with the input flattened to (tokens, hidden). Each gets a gradient of its own dtype."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    #: An adapter adds `reduced @ expansion.T` to the logits. They are (tokens, rank) and (classes, rank).
    reduced: Tensor | None = None
    expansion: Tensor | None = None


class Settings(NamedTuple):
    backend: Backend
    #: The dtype of the matmuls' operands and of the logits.
    dtype: torch.dtype
    max_workspace_bytes: int | None = None
    #: Whether a 16-bit weight's gradient is summed in fp32, however few the chunks.
    accumulate_wide: bool = False
    skip_ignored: bool = False
    #: The count of non-ignored tokens, if the host knows it already. They are then treated as one sequence.
    kept: int | None = None
    #: The `scaling` and `weight_gradient` of an `Fp8Recipe`. Without a scaling, the matmuls are not in FP8.
    fp8_scaling: str | None = None
    fp8_weight_gradient: str = "fp8"

    def recipe(self) -> Fp8Recipe | None:
        fields: Any = self.fp8_scaling, self.fp8_weight_gradient
        return None if self.fp8_scaling is None else Fp8Recipe(*fields)


def checked_layer(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str, str] = ("input", "linear_weight", "linear_bias"),
) -> Layer:
    """Check the operands, and autocast them as `F.linear` would. `names` are their names in error messages."""
    checks.tensor(names[0], input, min_dims=1)
    checks.tensor(names[1], weight, device=input.device)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(f"{names[1]} must have shape (classes, {input.shape[-1]}), got {tuple(weight.shape)}")
    input, weight = library.autocast(input), library.autocast(weight)
    checks.tensor(names[1], weight, (input.dtype,))
    if bias is not None:
        checks.tensor(names[2], bias, shape=weight.shape[:1], device=input.device)
        bias = library.autocast(bias)
        checks.tensor(names[2], bias, (input.dtype,))
    return Layer(input.reshape(input.shape[:-1].numel(), input.shape[-1]), weight, bias)


def with_adapter(layer: Layer, lora: Any, shard: Shard) -> Layer:
    """Add an op's `lora` argument to the layer. With a sharded vocabulary, a rank has all of A and its rows of B."""
    if lora is None:
        return layer
    if not isinstance(lora, tuple | list) or len(lora) not in (3, 4):
        raise TypeError("lora must be (a, b, scale) or (a, b, scale, dropout)")
    a, b, scale, dropout = adapter.checked(adapter.Adapter(*lora), layer.weight)
    dtype = adapter.working_dtype(a, layer.input.dtype)
    # An ignored token's NaN must not reach A's gradient. Any other NaN still reaches the loss, through the weight.
    input = F.dropout(layer.input.nan_to_num(0, 0, 0), dropout).to(dtype)
    return Layer(*layer[:3], F.linear(input, shard.shared(a).to(dtype)) * scale, b)


def checked_settings(
    layer: Layer, backend: Backend, max_workspace_bytes: int | None, accum_dtype: torch.dtype | None, skip_ignored: bool
) -> Settings:
    if max_workspace_bytes is not None:
        checks.integer("max_workspace_bytes", max_workspace_bytes, 1)
    checks.one_of("accum_dtype", accum_dtype, (None, torch.float32))
    return Settings(backend, layer.input.dtype, max_workspace_bytes, accum_dtype is not None, bool(skip_ignored))
