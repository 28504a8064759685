"""Argument checks. Each error names the argument, its value and what was expected."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
MASKS = (torch.bool, *INTEGERS, *FLOATS)

_FP32_MAX = torch.finfo(torch.float32).max
# For a number between 1 / this limit and this limit, both it and its reciprocal fit fp32 with room to spare.
_LARGEST_DIVISOR = 1e37


def is_dtensor(value: object) -> bool:
    """Recognise a DTensor by its class's name, because importing the class would take a second."""
    return type(value).__name__ == "DTensor" and isinstance(value, Tensor)


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def number(name: str, value: float, low: float = -_FP32_MAX, high: float = _FP32_MAX, *, above: bool = False) -> float:
    """Check that `value` is finite and in [low, high], or in (low, high] with `above`, and return it as a float.

    The default bounds are fp32's, because kernels receive the number in fp32.
    """
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, int | float | Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (-math.inf < value < math.inf and low <= value <= high) or (above and value == low):
        bounds = f"{'(' if above else '['}{low:.3g}, {high:.3g}{')' if high == math.inf else ']'}"
        raise ValueError(f"{name} must be a finite number in {bounds}, got {value}")
    return float(value)


def divisor(name: str, value: float) -> float:
    """Check that `value` is a positive number that kernels can divide by, and return it as a float."""
    return number(name, value, 1 / _LARGEST_DIVISOR, _LARGEST_DIVISOR)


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
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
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


def require(valid: Tensor, error: type[Exception], message: str) -> None:
    """Require all of `valid` to be True. On the CPU this raises at once, and elsewhere it asserts asynchronously."""
    if not valid.is_cpu:
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise error(message)


def require_when_run(valid: Tensor, error: type[Exception], message: str) -> None:
    """Like `require`, but also works under `torch.compile` and with meta tensors."""
    if torch.compiler.is_compiling():
        torch._assert_async(valid.all(), message)
    elif not valid.is_meta:
        require(valid, error, message)
