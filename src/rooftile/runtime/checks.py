"""Argument errors. Each names the argument, what it got and what it needs."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def is_dtensor(value: object) -> bool:
    """With no import, which would take a second."""
    return isinstance(value, Tensor) and type(value).__name__ == "DTensor"


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def number(name: str, value: float, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with `above`, as a float."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, int | float | Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (-math.inf < value < math.inf and low <= value <= high) or (above and value == low):
        bounds = f"{'(' if above or low == -math.inf else '['}{low}, {high}{')' if high == math.inf else ']'}"
        raise ValueError(f"{name} must be a finite number in {bounds}, got {value}")
    return float(value)


def integer(name: str, value: int, low: int = -(2**63)) -> int:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not low <= value <= 2**63 - 1:
        raise ValueError(f"{name} must be a 64-bit int of at least {low}, got {value}")
    return value


def tensor(
    name: str,
    value: Tensor,
    dtypes: Sequence[torch.dtype] = FLOATS,
    *,
    shape: Sequence[int] | None = None,
    min_dims: int = 0,
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor here, got a DTensor: pass its local or full tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if value.dim() < min_dims:
        raise ValueError(f"{name} must have at least {min_dims} dimension(s), got shape {tuple(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the input, got {value.device}")


def single(name: str, value: Tensor, dtypes: Sequence[torch.dtype] = FLOATS, *, device: torch.device) -> None:
    tensor(name, value, dtypes, device=device)
    if value.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
