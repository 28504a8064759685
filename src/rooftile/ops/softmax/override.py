"""Route PyTorch's own softmax through our kernels, below autograd, so that every caller gets them."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.ops import dispatch
from rooftile.ops.softmax.op import softmax_backward, softmax_forward
from rooftile.runtime import checks
from rooftile.runtime.backends import Backend

_lock = threading.Lock()
_users = 0
_library: Any = None


@contextmanager
def override_torch() -> Iterator[None]:
    """Within the block, PyTorch's softmax and log_softmax run rooftile's kernels, forward and backward.

    It holds for the whole process, and may be nested. Calls that would get the `torch` back end are left alone.
    """
    global _library, _users
    with _lock:
        if not _users:
            _library = _install()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _library._destroy()


def _install() -> Any:
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    kinds = [k for k in {accelerator.type, "cpu"} if dispatch.backend_for("softmax", k) != "torch"]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in map(torch._C._dispatch_key_for_device, kinds):
            for name, log in ("_softmax", False), ("_log_softmax", True):
                for op, route in (name, _forward), (f"{name}_backward_data", _backward):
                    original = torch.library.get_kernel(f"aten::{op}", key)
                    library.impl(op, partial(route, original, log), key, with_keyset=True)
    return library


def _forward(original: Any, log: bool, keys: Any, input: Tensor, dim: int, half_to_float: bool) -> Any:
    backend = _backend(input, dim, log)
    if backend == "torch":
        return original.call_boxed(keys, input, dim, half_to_float)
    return softmax_forward(backend, input, dim % input.dim(), log, torch.float32 if half_to_float else input.dtype)


def _backward(original: Any, log: bool, keys: Any, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
    backend = _backend(output, dim, log)
    if backend == "torch" or (grad.shape, grad.dtype, grad.device) != (output.shape, output.dtype, output.device):
        return original.call_boxed(keys, grad, output, dim, dtype)
    return softmax_backward(backend, output, grad, dim % output.dim(), log, dtype)


def _backend(x: Tensor, dim: int, log: bool) -> Backend:
    """Choose the back end. Scalars and invalid arguments go to PyTorch, so that its error messages are unchanged."""
    ours = x.dtype in checks.FLOATS and -x.dim() <= dim < x.dim()
    return dispatch.select("log_softmax" if log else "softmax", x) if ours else "torch"
