"""CUDA graphs without a GPU. A capture notes each operation with its tensors, and a replay repeats them in that memory.

So, as on a GPU, a replay sees nothing but the present values at the addresses and the numbers of the capture.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rooftile.runtime import capture


def _alias(x):
    """Return the same memory, out of reach of `x.data = ...` and of autograd."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class _Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.written = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("a capture cannot wait for a value")
        for schema, x in zip(op._schema.arguments, args, strict=False):
            if schema.is_write and isinstance(x, torch.Tensor) and op.overloadpacket is not torch.ops.aten.set_:
                self.written.append((_alias(x), x.detach().clone()))
        output = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.name() and op.overloadpacket is not torch.ops.aten.set_:
            self.steps.append((op, *tree_map_only(torch.Tensor, _alias, (args, kwargs or {}, output))))
        return output

    def __exit__(self, *error):
        """Undo every in-place write, because a real capture runs nothing."""
        super().__exit__(*error)
        while self.written:
            x, before = self.written.pop()
            x.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, output in self.steps:
                for old, new in zip(tree_leaves(output), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Recorder:
    total_bytes, reserved_bytes, session = 2**40, 0, nullcontext

    def __init__(self, device):
        pass

    def capture(self, function):
        with torch.random.fork_rng([]), _Noting() as noting:
            function()
        return noting.replay

    def waits_in(self, function):
        """Run the function. In this emulation a wait for the device shows only in the capture, which then fails."""
        return bool(function())

    def take_turn(self):
        pass

    def random_state(self):
        return torch.get_rng_state()

    @contextmanager
    def random_numbers_from(self, state):
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            yield


def install(monkeypatch):
    monkeypatch.setattr(capture, "is_available", lambda device: True)
    monkeypatch.setattr(capture, "Recorder", Recorder)
