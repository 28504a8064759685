"""The formula, in plain differentiable PyTorch."""

from torch import Tensor

from rooftile.runtime.library import norm_dtype, widen


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    groups: Tensor = widen(input).unflatten(1, (num_groups, input.shape[1] // num_groups)).flatten(2)
    centred = groups - groups.mean(2, keepdim=True)
    y = (centred * (centred.square().mean(2, keepdim=True) + eps).rsqrt()).reshape(input.shape)
    by_channel = input.shape[1], *[1] * (input.dim() - 2)
    y = y if weight is None else y * widen(weight).reshape(by_channel)
    return (y if bias is None else y + widen(bias).reshape(by_channel)).to(norm_dtype(input))
