"""Where a function is defined, and which functions are running."""

import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "bitsandbytes", "liger_kernel", "kernels", "rooftile"}


def home(function: Any) -> str:
    """Return the name of the Python module that defines the function."""
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def is_library_code(function: Any) -> bool:
    """Whether a function comes from a library that we know, and not from user code, which may do anything."""
    return package_of(getattr(function, "func", function)) in _LIBRARIES


def is_trls(function: Any) -> bool:
    return package_of(getattr(function, "func", function)) == "trl"


def is_pytorchs(function: Any) -> bool:
    """Whether something that is found in one of PyTorch's namespaces computes what PyTorch put there."""
    is_own = not callable(function) or package_of(function) in ("torch", "builtins", "None")
    return is_own or is_zero3s_linear(function)


def is_zero3s_linear(function: Any) -> bool:
    """Whether this is the function that ZeRO-3 puts in place of `F.linear`. It only saves its weight differently."""
    return home(function) == "deepspeed.runtime.zero.linear"


def package_of(function: Any) -> str:
    # A wrapper may copy another function's `__module__`, but not its globals.
    function = function.__func__ if isinstance(function, MethodType) else function
    scope = function.__globals__ if isinstance(function, FunctionType) else {"__name__": home(function)}
    return str(scope.get("__name__")).partition(".")[0]


def is_our_wrapper(method: Any) -> bool:
    """Whether the method is a wrapt wrapper that `rooftile compare` has put around a trainer's method."""
    return package_of(getattr(method, "_self_wrapper", None)) == "rooftile"


def callers() -> Iterator[FrameType]:
    """Yield the frames of the running functions, from the nearest outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
