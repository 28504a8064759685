"""Skips an operator's Python on all calls but the first.

For given shapes, strides and options, most operators always make the same allocations and launches. Working those out
costs several times what making them does, so the first call is recorded and later ones replay it on their own tensors.
A call that does anything else, such as copying a strided input, is never replayed.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rooftile.runtime.devices import profile_for

_ZEROS = torch.ops.aten.new_zeros.default
_ALLOCATORS = (torch.ops.aten.new_empty.default, torch.ops.aten.new_empty_strided.default, _ZEROS)
_VALUES = {type(None), bool, int, float, str, torch.dtype}
_SEQUENCES = {list, tuple, torch.Size}
TENSORS = {Tensor, torch.nn.Parameter}
_MAX_TAPES = 4096

# None stands for a call that cannot be replayed.
tapes: dict[tuple[Any, ...], "Tape | None"] = {}


class _Thread(threading.local):
    recorder: "Recorder | None" = None


thread = _Thread()


def call(function: Callable[..., Any], operator: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`function(*args)`. Whatever needs the dispatcher (modes, subclasses, lazy negation) goes to its `operator`."""
    if torch._C._len_torch_dispatch_stack():
        return operator(*args)
    key: list[Any] = [function]
    tensors = []
    for arg in args:
        kind = type(arg)
        if kind in _VALUES:
            key.append(arg)
        elif kind in _SEQUENCES:
            key.append(tuple(arg))
        elif kind in TENSORS and torch._C._has_storage(arg) and not arg.is_neg():
            tensors.append(arg)
            # Kernels are compiled for their pointers' alignment.
            key += arg.shape, arg.stride(), arg.dtype, arg.data_ptr() % 16
        else:
            return operator(*args)
    device = tensors[0].device
    profile = profile_for(device)
    signature = *key, device, profile
    if tape := tapes.get(signature):
        return tape.play(tensors, device)
    if not profile.replay or tensors[0].is_meta:
        return operator(*args)
    # Tensors are told apart by their addresses, and an empty one has none.
    if signature in tapes or len({x.data_ptr() for x in tensors if x.numel()}) < len(tensors):
        return function(*args)
    with Recorder(tensors) as recorder:
        outputs = function(*args)
    if len(tapes) >= _MAX_TAPES:
        tapes.clear()
    tapes[signature] = recorder.finish(outputs)
    return outputs


class Tape:
    """A call's tensors are numbered: its arguments, then its allocations. The tape holds none of them."""

    def __init__(self) -> None:
        self.allocations: list[Callable[[], Tensor]] = []
        # A launcher, its arguments, and which of those are which tensor.
        self.launches: list[tuple[Callable[..., Any], list[Any], list[tuple[int, int]]]] = []
        self.outputs: int | list[int] = []
        self.by_address = True

    def play(self, tensors: list[Tensor], device: torch.device) -> Tensor | tuple[Tensor, ...]:
        tensors += [allocate() for allocate in self.allocations]
        # Given an address, a launcher need not ask the driver about it. cuTile and the interpreter need tensors.
        operands = [x.data_ptr() for x in tensors] if self.by_address else tensors
        with torch.accelerator.device_index(device.index):
            for launcher, template, places in self.launches:
                args = template.copy()
                for position, number in places:
                    args[position] = operands[number]
                launcher(*args)
        return tensors[self.outputs] if isinstance(self.outputs, int) else tuple([tensors[n] for n in self.outputs])


class Recorder(TorchDispatchMode):
    """Sees every PyTorch op of a call, and gives up at any but an allocation or a view that starts where it did."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tape: Tape | None = Tape()
        self._tensors, self._launching = tensors, False

    def __enter__(self) -> "Recorder":
        super().__enter__()
        thread.recorder = self
        return self

    def __exit__(self, *exception: Any) -> None:
        thread.recorder = None
        super().__exit__(*exception)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self._tape is None or self._launching or op is torch.ops.aten.promote_types.default:
            return result
        if op in _ALLOCATORS:
            self._tensors.append(result)
            self._tape.allocations.append(_allocator(result, op is _ZEROS))
        elif not (op.is_view and isinstance(result, Tensor) and result.data_ptr() == args[0].data_ptr()):
            self._tape, self._tensors = None, []
        return result

    @contextmanager
    def launching(self) -> Iterator[None]:
        """A launch may have PyTorch ops of its own, which are not the call's."""
        self._launching = True
        yield
        self._launching = False

    def add(self, launcher: Callable[..., Any], args: Sequence[Any], by_address: bool) -> None:
        numbers = {(x.data_ptr(), x.dtype): number for number, x in enumerate(self._tensors)}
        places = [(i, numbers.get((x.data_ptr(), x.dtype), -1)) for i, x in enumerate(args) if isinstance(x, Tensor)]
        if any(number < 0 for _, number in places) or any(hasattr(x, "block_shape") for x in args):
            # An unknown tensor, or a tensor descriptor, which holds an address.
            self._tape = None
        elif self._tape is not None:
            self._tape.by_address &= by_address
            self._tape.launches.append((launcher, [None if isinstance(x, Tensor) else x for x in args], places))

    def finish(self, outputs: Tensor | tuple[Tensor, ...]) -> Tape | None:
        numbers = {id(x): number for number, x in enumerate(self._tensors)}
        found = [numbers.get(id(x), -1) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
        if self._tape is None or -1 in found:
            return None
        self._tape.outputs = found if isinstance(outputs, tuple) else found[0]
        return self._tape


def _allocator(x: Tensor, zeroed: bool) -> Callable[[], Tensor]:
    if zeroed:
        return partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
    if x.shape == (0,):
        # With no empty argument, this is `library.allocate_if`'s stand-in for None, which nothing looks at.
        with torch.inference_mode(False):
            stand_in = x.new_empty(0)
        return lambda: stand_in
    return partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
