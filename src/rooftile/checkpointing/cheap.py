"""Recomputing the activations that cost less to compute again than to keep.

An op's autograd Function opts in by defining `recompute(ctx)`, which rebuilds its first `recomputed` outputs from the
tensors that it saves anyway. When a later op saves such an output, or a view or a cast of it, autograd stores only a
handle that recomputes the output.
"""

from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rooftile.checkpointing.held import Handle, Held, Hold


class _Source:
    """An op's autograd node and its recomputed outputs.

    The outputs are recomputed once for all the ops that saved them, and are freed after the last of those.
    """

    def __init__(self, node: Any) -> None:
        self.node = node

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return tuple(self.node._forward_cls.recompute(self.node))


class _Dropped:
    def __init__(self, x: Tensor, base: Tensor, source: _Source, index: int) -> None:
        self.source, self.index, self.dtype, self.device = source, index, x.dtype, x.device
        self.base_strides, self.view = base.stride(), (x.shape, x.stride(), x.storage_offset())

    def get(self) -> Tensor:
        base = self.source.outputs[self.index]
        if (base.dtype, base.device, base.stride()) != (self.dtype, self.device, self.base_strides):
            base = torch.empty_strided(base.shape, self.base_strides, dtype=self.dtype, device=self.device).copy_(base)
        return base.as_strided(*self.view)


class CheapResults:
    """Saved-tensor hooks that drop one layer's recomputable activations. Every other saved tensor goes to `hold`."""

    def __init__(self, hold: Hold = Held) -> None:
        self.any_dropped, self._hold = False, hold
        self._sources: WeakValueDictionary[int, _Source] = WeakValueDictionary()

    def dropped(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda packed: packed.get())

    def _pack(self, x: Tensor) -> Handle:
        base = x if x._base is None else x._base
        node, index = base.grad_fn, base.output_nr
        if node is not None and node.name() == "ToCopyBackward0":
            node, index = node.next_functions[0]
        offered = getattr(getattr(node, "_forward_cls", None), "recomputed", 0)
        if index >= offered or type(x) is not Tensor or x._version or x.dtype != base.dtype:
            return self._hold(x)
        self.any_dropped = True
        return _Dropped(x, base, self._sources.setdefault(id(node), _Source(node)), index)
