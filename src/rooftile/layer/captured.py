"""One layer's forward and backward at one size, as two CUDA graphs.

A graph reads and writes fixed addresses. We use those only while a replay lasts: each call copies its inputs in, and
copies its results and saved tensors out. Calls may therefore come in any order, and none depends on what another left.
"""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.checkpointing.held import Held, Hold
from rooftile.layer.engine import Context, run_layer
from rooftile.layer.keeping import Level, Outcome, run_keeping
from rooftile.layer.spec import LayerSpec
from rooftile.runtime import records
from rooftile.runtime.capture import Recorder
from rooftile.runtime.tiling import next_power_of_2, round_up

# Kernels are chosen by their operands' alignment, so each copy starts at a multiple of this many bytes.
_ALIGNMENT = 512


class Buffers:
    """The graphs' static buffers. All layers and sizes share one buffer for each purpose, which grows by doubling."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._by_purpose = device, dict[Any, Tensor]()
        #: The tensor of a `Context` that was last copied into each buffer, by the buffer's address.
        self._loaded: dict[int, weakref.ref[Tensor]] = {}

    def take(self, purpose: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size, buffer = math.prod(shape) * dtype.itemsize, self._by_purpose.get(purpose)
        if buffer is None or len(buffer) < size:
            room = max(_ALIGNMENT, next_power_of_2(size))
            buffer = self._by_purpose[purpose] = torch.empty(room, dtype=torch.uint8, device=self._device)
        # A view would share its version counter with the buffer's other views, and autograd would then report their
        # writes as in-place changes.
        return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), 0, shape, _dense_strides(shape))

    def load(self, slots: list[Tensor], tensors: list[Tensor]) -> None:
        """Copy a context's tensors in. All layers get the same ones, so most calls find them there already."""
        for slot, x in zip(slots, tensors, strict=True):
            if (last := self._loaded.get(slot.data_ptr())) is None or last() is not x:
                slot.copy_(x.detach())
                self._loaded[slot.data_ptr()] = weakref.ref(x)


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


class _Saved:
    """A tensor that forward has saved for backward."""

    def __init__(self, x: Tensor) -> None:
        self.tensor = x.detach()

    def get(self) -> Tensor:
        return self.tensor


class _SavedTensors:
    """Moves the tensors that one forward saves into a single buffer, except those whose addresses are already fixed."""

    def __init__(self, fixed: list[Tensor]) -> None:
        self._fixed = {x.untyped_storage().data_ptr() for x in fixed}
        self._by_storage: dict[int, list[_Saved]] = {}

    def hold(self, x: Tensor) -> _Saved:
        saved, address = _Saved(x), x.untyped_storage().data_ptr()
        if x.numel() and address not in self._fixed:
            self._by_storage.setdefault(address, []).append(saved)
        return saved

    def gather(self, buffers: Buffers) -> Tensor:
        groups = list(self._by_storage.values())
        sizes = [round_up(max(_end_of(x.tensor) for x in group), _ALIGNMENT) for group in groups]
        buffer, start = buffers.take("saved", [sum(sizes)], torch.uint8), 0
        for group, size in zip(groups, sizes, strict=True):
            source = buffer.new_empty(0).set_(group[0].tensor.untyped_storage())[:size]
            buffer[start : start + len(source)].copy_(source)
            for saved in group:
                x = saved.tensor
                place = buffer.untyped_storage(), start // x.itemsize + x.storage_offset(), x.shape, x.stride()
                saved.tensor = x.new_empty(0).set_(*place)
            start += size
        return buffer


def _end_of(x: Tensor) -> int:
    """Return how many bytes of its storage a tensor reaches into."""
    last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(last + 1) * x.itemsize


class CapturedLayer:
    def __init__(
        self,
        recorder: Recorder,
        buffers: Buffers,
        spec: LayerSpec,
        context: Context,
        hidden: Tensor,
        level: Level | None,
        warm_up: bool,
    ) -> None:
        """Capture the graphs. They hold the addresses of the spec's tensors, but not the tensors."""
        self._buffers = buffers
        self._d_input: Tensor | None = None
        self._slots = [buffers.take(i, x.shape, x.dtype) for i, x in enumerate(records.tensors(context))]
        self._input = buffers.take("input", hidden.shape, hidden.dtype)
        # Detached copies keep the hooks on the real parameters out of the capture.
        learns = torch.is_grad_enabled()
        spec = records.map_tensors(lambda x: x.detach().requires_grad_(learns and x.requires_grad), spec)
        input = self._input.detach().requires_grad_(learns and hidden.requires_grad)
        pairs = zip(self._slots, records.tensors(context), strict=True)
        given = tuple(slot.detach().requires_grad_(learns and x.requires_grad) for slot, x in pairs)
        sources = [x for x in (input, *given, *records.tensors(spec)) if x.requires_grad]
        run = partial(_run, spec, records.with_tensors(context, given), input, level)
        saved, outputs = _SavedTensors(records.tensors(spec) + self._slots), list[Tensor]()

        def forward() -> None:
            with torch.autograd.graph.saved_tensors_hooks(saved.hold, _Saved.get):
                outcome = run(saved.hold)
            outputs.extend(outcome.output)
            self.outcome = Outcome(None, *outcome[1:])
            self.constant_outputs = [i for i, x in enumerate(outputs) if not x.requires_grad]
            self._outputs = [
                buffers.take(("output", i), x.shape, x.dtype).copy_(x.detach()) for i, x in enumerate(outputs)
            ]
            self._saved = saved.gather(buffers)

        def backward() -> None:
            gradients = _differentiate(outputs, sources, self._outputs)
            if input.requires_grad:
                self._d_input = buffers.take("input's gradient", input.shape, input.dtype).copy_(gradients.pop(0))
            self._gradients = _Gradients(buffers, gradients)

        self._input.copy_(hidden.detach())
        buffers.load(self._slots, records.tensors(context))
        with recorder.session(), torch.autograd.set_multithreading_enabled(False):
            if warm_up:
                # Kernels are compiled and loaded, and cuBLAS takes its workspace, at their first use.
                with recorder.random_numbers_from(recorder.random_state()):
                    results = run(Held).output
                    if sources:
                        _differentiate(results, sources, [x.detach() for x in results])
            self._replay_forward = recorder.capture(forward)
            self._replay_backward = recorder.capture(backward) if sources else None

    def forward(self, context: list[Tensor], hidden: Tensor) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Return the outputs, and the bytes that `backward` needs."""
        self._buffers.load(self._slots, context)
        self._input.copy_(hidden)
        self._replay_forward()
        return tuple(x.clone() for x in self._outputs), None if self._replay_backward is None else self._saved.clone()

    def backward(self, context: list[Tensor], saved: Tensor, grads: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the input's gradient or None, followed by those that the context's and the spec's tensors need."""
        assert self._replay_backward is not None
        self._buffers.load(self._slots, context)
        self._saved.copy_(saved)
        for buffer, grad in zip(self._outputs, grads, strict=True):
            buffer.copy_(grad)
        self._replay_backward()
        return [None if self._d_input is None else self._d_input.clone(), *self._gradients.copies()]


def _run(spec: LayerSpec, context: Context, hidden: Tensor, level: Level | None, hold: Hold) -> Outcome:
    """Run the layer. The outcome's output is a list: the hidden states, and any keys and values for later layers."""
    left = list[Tensor]()
    if getattr(spec.mixer.body, "shares", None) == "leaves":
        context = context._replace(shared=lambda *pair: left.extend(pair))
    outcome = run_keeping(level, partial(run_layer, spec, context), hidden, hold=hold)
    return outcome._replace(output=[outcome.output, *left])


def _differentiate(outputs: list[Tensor], sources: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
    roots, grads = zip(*[pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad], strict=True)
    # This runs during the model's forward, but must compute what a real backward would, which is outside autocast.
    with torch.autocast(outputs[0].device.type, enabled=False):
        return list(torch.autograd.grad(roots, sources, grads, materialize_grads=True))


class _Gradients:
    """Gradients, end to end in one buffer for each dtype, so that one copy takes them all out."""

    def __init__(self, buffers: Buffers, gradients: list[Tensor]) -> None:
        sizes = dict.fromkeys((x.dtype for x in gradients), 0)
        self._places = []
        for x in gradients:
            self._places.append((x.dtype, (x.shape, _dense_strides(x.shape), sizes[x.dtype])))
            sizes[x.dtype] += round_up(x.nbytes, _ALIGNMENT) // x.itemsize
        self._flat = {dtype: buffers.take(("gradients", dtype), [size], dtype) for dtype, size in sizes.items()}
        if gradients:
            torch._foreach_copy_(self._views(self._flat), gradients)

    def copies(self) -> list[Tensor]:
        return self._views({dtype: x.clone() for dtype, x in self._flat.items()})

    def _views(self, flat: dict[torch.dtype, Tensor]) -> list[Tensor]:
        return [flat[dtype].as_strided(*place) for dtype, place in self._places]
