"""Runs cuTile kernels on the CPU, a program at a time, with tensors for tiles. cuTile has no interpreter of its own."""

from types import SimpleNamespace
from unittest.mock import patch

import cuda.tile as ct
import torch
from torch import as_tensor

from rooftile.runtime import backends, cutile

DTYPES = {getattr(ct, name): getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int64", "int32")}
DTYPES |= {ct.int16: torch.int16, ct.uint64: torch.int64, ct.bool_: torch.bool}
DTYPES |= {dtype: dtype for dtype in DTYPES.values()}


class Array:
    """A cuTile array over a tensor. Any access outside the tensor's storage raises."""

    def __init__(self, x):
        self.dtype = next(key for key, dtype in DTYPES.items() if dtype == x.dtype)
        self._memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()], [1])

    def get_raw_memory(self):
        return self

    def load_offset(self, at, mask, padding_value):
        at, mask = self._checked(at, mask)
        return torch.full(at.shape, padding_value, dtype=self._memory.dtype).masked_scatter(
            mask, self._memory[at[mask]]
        )

    def store_offset(self, at, value, mask):
        at, mask = self._checked(at, mask)
        self._memory[at[mask]] = value.expand(at.shape)[mask]

    def atomic_add_offset(self, at, value, memory_order=None):
        before = self._memory[at].clone()
        self._memory[at] = before + value
        return before

    def _checked(self, at, mask):
        at, mask = torch.broadcast_tensors(as_tensor(at).long(), as_tensor(True if mask is None else mask))
        assert (at[mask] >= 0).all()
        return at, mask


def _reduction(function, nan=None):
    def reduce(x, axis=None, keepdims=False):
        x = x if nan is None or not x.is_floating_point() else x.where(x == x, nan)
        return function(x, () if axis is None else axis, keepdims).to(x.dtype)

    return reduce


def _divisible(x, divisor):
    assert x % divisor == 0
    return as_tensor(x)


def _assert(condition, message):
    assert condition, message


LANGUAGE = {name: getattr(torch, name) for name in ("abs", "log", "reshape", "rsqrt")} | {
    "arange": lambda size, dtype: torch.arange(size, dtype=DTYPES[dtype]),
    "assert_": _assert,
    "assume_divisible_by": _divisible,
    "astype": lambda x, dtype: as_tensor(x).to(DTYPES[dtype], copy=True),
    "cdiv": lambda a, b: (a + b - 1) // b,
    "exp2": lambda x, flush_to_zero: x.exp2(),
    "full": lambda shape, value, dtype: torch.full(shape, value, dtype=DTYPES[dtype]),
    "max": _reduction(torch.amax, -torch.inf),
    "maximum": lambda a, b: torch.fmax(as_tensor(a), as_tensor(b)),
    "min": _reduction(torch.amin, torch.inf),
    "minimum": lambda a, b: torch.fmin(as_tensor(a), as_tensor(b)),
    "static_iter": iter,
    "sum": _reduction(torch.sum),
    "truediv": lambda a, b, **rounding: a / b,
    "where": lambda condition, a, b: torch.where(as_tensor(condition), a, b),
    "zeros": lambda shape, dtype: torch.zeros(shape, dtype=DTYPES[dtype]),
}
# Tiles are values: `+=` makes a new one.
OPERATORS = {f"__i{name}__": getattr(torch.Tensor, f"__{name}__") for name in ("add", "sub", "mul")}


def _run(kernel, programs, *args):
    args = [Array(x) if isinstance(x, torch.Tensor) else x for x in args]
    program = SimpleNamespace(index=0)
    grid = {"bid": lambda axis: as_tensor(program.index), "num_blocks": lambda axis: programs}
    plain = torch.autocast("cpu", enabled=False)
    with patch.multiple(ct, **LANGUAGE, **grid), patch.multiple(torch.Tensor, **OPERATORS), plain:
        for program.index in range(programs):
            kernel.fn(*args)


def install(monkeypatch):
    monkeypatch.setattr(cutile, "obstacle", lambda: "")
    monkeypatch.setattr(
        backends, "is_interpreted", lambda name, others=backends.is_interpreted: name == "cutile" or others(name)
    )
    monkeypatch.setattr(cutile.Kernel, "launch", lambda kernel, plan, device, args: _run(kernel, plan.programs, *args))
