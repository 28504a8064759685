"""Replaying small layers from CUDA graphs, since the host launches their kernels more slowly than the GPU runs them."""

import threading
import time
from collections.abc import Collection, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from rooftile.layer.captured import Buffers, CapturedLayer
from rooftile.layer.engine import Context
from rooftile.layer.keeping import Level, Outcome
from rooftile.layer.recurrent.mixers import GatedConvolution, GatedDelta
from rooftile.layer.spec import LayerSpec, has_dropout, projections
from rooftile.runtime import backends, capture, library, operators
from rooftile.runtime.devices import is_capturing, profile_for
from rooftile.runtime.launch import SCALARS
from rooftile.runtime.tiling import round_up

#: The host takes about as long over one projection, adapter or norm as each GPU core does over this many
#: multiplications in 16 bits.
HOST_BOUND_WORK = 2 * 10**8
MOST_TOKENS = 8192
# The host takes as long over the rest of a recurrent mixer as over this many projections.
_RECURRENT_PIECES: dict[type, int] = {GatedConvolution: 2, GatedDelta: 20}
#: A layer is captured once it has run this often with the same tensors and settings, at whatever sizes.
EAGER_CALLS = 2
#: Capturing stops after this many pairs of a layer and a size, after this many seconds in all, or once the graphs take
#: this share of the device's memory.
MOST_CAPTURES, MOST_SECONDS, MOST_MEMORY = 2048, 15.0, 0.04


def size_for(tokens: int) -> int:
    """Round a count of tokens up to one of a few sizes: the multiples of 128, and from 1024 on, four in each octave."""
    return round_up(tokens, max(128, 2 ** (tokens.bit_length() - 3)))


def are_host_bound(specs: Collection[LayerSpec], tokens: int, like: Tensor, level: str | None) -> bool:
    work = tokens * sum(x.inputs * x.outputs for spec in specs for x in projections(spec))
    # Without the matrix units, fp32 takes about eight times as long.
    work *= 1 if library.autocast_dtype(like).itemsize == 2 else 8
    # A checkpointed layer takes the host twice as long, and has few saved tensors to copy out of a graph.
    bound = HOST_BOUND_WORK * sum(map(_pieces, specs)) * (2 if level in ("inputs", "layers") else 1)
    return tokens <= MOST_TOKENS and work <= bound * profile_for(like.device).cores


def _pieces(spec: LayerSpec) -> int:
    mixer = spec.mixer.body
    norms = 2 + len(getattr(mixer, "norms", ()) + spec.mixer.after + spec.feed_forward.after)
    return norms + _RECURRENT_PIECES.get(type(mixer), 0) + sum(1 + (x.adapter is not None) for x in projections(spec))


class Graphs:
    """The captured layers of one decoder on one device."""

    def __init__(self, device: torch.device) -> None:
        self.recorder, self._buffers = capture.Recorder(device), Buffers(device)
        #: Replays share their buffers, so threads take turns.
        self.lock = threading.RLock()
        self._calls: dict[Hashable, int] = {}
        self._captured: dict[Hashable, CapturedLayer] = {}
        self._warmed: set[Hashable] = set()
        self._seconds, self._failure = 0.0, ""

    def run(self, spec: LayerSpec, context: Context, hidden: Tensor, level: Level | None) -> Outcome | str | None:
        """Replay the layer from its CUDA graph, capturing that first if it is due.

        The spec must be closed. If the layer must run eagerly, return the reason, or None if it is only too early to
        capture it.
        """
        if obstacle := _why_not_now(context, hidden, level):
            return obstacle
        leave = context.shared if callable(context.shared) else None
        context = context._replace(shared=None) if leave else context
        described, given = _Description(spec), _Description(context)
        addresses = tuple(map(Tensor.data_ptr, described.tensors + described.others))
        layer = tuple(described.form), addresses, level, _settings(hidden)
        size = tuple(given.form), hidden.shape, hidden.dtype, hidden.requires_grad
        if (captured := self._captured.get((layer, size))) is None:
            with self.lock:
                found = self._capture(layer, size, spec, context, hidden, level)
            if not isinstance(found, CapturedLayer):
                return found
            captured = found
        draws_again = level in ("inputs", "layers") and has_dropout(spec)
        call = _ReplayedCall(self, captured, given.tensors, described.tensors, draws_again)
        output, *left = _Replayed.apply(
            call, hidden, *[x for x in given.tensors + described.tensors if x.requires_grad]
        )
        if leave:
            leave(*left)
        return captured.outcome._replace(output=output)

    def _capture(
        self, layer: Any, size: Any, spec: LayerSpec, context: Context, hidden: Tensor, level: Level | None
    ) -> CapturedLayer | str | None:
        if obstacle := self._why_no_more():
            return obstacle
        if len(self._calls) > 2 * MOST_CAPTURES:
            self._calls.clear()
        self._calls[layer] = self._calls.get(layer, 0) + 1
        if self._calls[layer] <= EAGER_CALLS:
            return None
        # Layers that differ only in their addresses run the same kernels.
        kernels, start = (layer[0], layer[2:], size), time.perf_counter()
        try:
            self.recorder.take_turn()
            captured = CapturedLayer(
                self.recorder, self._buffers, spec, context, hidden, level, kernels not in self._warmed
            )
        except RuntimeError as error:
            self._failure = f"a capture failed: {str(error).strip().splitlines()[0]}"
            return self._failure
        finally:
            self._seconds += time.perf_counter() - start
        self._warmed.add(kernels)
        self._captured[layer, size] = captured
        return captured

    def _why_no_more(self) -> str:
        if len(self._captured) >= MOST_CAPTURES or self._seconds >= MOST_SECONDS:
            return "the batches have more sizes than are worth capturing, so new ones run eagerly"
        if self.recorder.reserved_bytes >= MOST_MEMORY * self.recorder.total_bytes:
            return f"the graphs have taken their {MOST_MEMORY:.0%} of the memory, so new sizes run eagerly"
        return self._failure


def _why_not_now(context: Context, hidden: Tensor, level: Level | None) -> str | None:
    if level == "offload":
        return 'checkpoint="offload" copies to the host'
    if library.saved_tensor_hooks() is not None or library.is_in_backward():
        return "something else checkpoints or offloads the layers"
    if torch.is_inference_mode_enabled() or torch.is_anomaly_enabled() or is_capturing(hidden.device):
        return "the call is in inference mode, detects anomalies, or is itself being captured"
    if not operators.may_skip_dispatcher([hidden]):
        return "a dispatch mode watches the call"
    return "RoPE's tables need a gradient" if context.cos is not None and context.cos.requires_grad else None


def _settings(hidden: Tensor) -> Hashable:
    """Return the global settings that decide which kernels a layer runs."""
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction
    modes = torch.is_grad_enabled(), library.autocast_dtype(hidden), torch.is_autocast_enabled(hidden.device.type)
    return *modes, *precision, backends.requested(hidden.device), profile_for(hidden.device).name


class _Description:
    """Everything in a spec or a context except its tensors' values. Each layer is described anew on each call."""

    def __init__(self, record: tuple[Any, ...]) -> None:
        #: The settings, and the shape, strides, dtype and `requires_grad` of each tensor.
        self.form: list[Any] = []
        #: The tensors in the order of `records.tensors`, and the further tensors that quantised weights need.
        self.tensors: list[Tensor] = []
        self.others: list[Tensor] = []
        self._add(record)

    def _add(self, record: tuple[Any, ...]) -> None:
        note = self.form.append
        note((type(record), len(record)))
        for x in record:
            if type(x) in SCALARS:
                note(x)
            elif isinstance(x, tuple):
                self._add(x)
            elif type(x) is Parameter or isinstance(x, Tensor):
                note((x.shape, x.stride(), x.dtype, x.requires_grad))
                self.tensors.append(x)
            else:
                note(x.shape)
                self.others += x.tensors()


class _ReplayedCall(NamedTuple):
    graphs: Graphs
    layer: CapturedLayer
    context: list[Tensor]
    tensors: list[Tensor]
    #: Whether backward runs the layer again, and must then draw the same random numbers.
    draws_again: bool


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _ReplayedCall, hidden: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        recorder = call.graphs.recorder
        with call.graphs.lock:
            recorder.take_turn()
            ctx.random_state = recorder.random_state() if call.draws_again else None
            outputs, saved = call.layer.forward(call.context, hidden)
        # The weights are saved so that autograd notices an in-place change. Their storages are held so that the
        # addresses in the graph stay valid.
        ctx.save_for_backward(saved, *call.tensors)
        ctx.call, ctx.storages = call._replace(tensors=[]), [x.untyped_storage() for x in call.tensors]
        ctx.addresses = [x.data_ptr() for x in ctx.storages]
        ctx.mark_non_differentiable(*[outputs[i] for i in call.layer.constant_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> library.Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError("a layer that is replayed from a graph cannot take create_graph=True: pass graphs=False")
        if [x.data_ptr() for x in ctx.storages] != ctx.addresses:
            raise RuntimeError("the weights' memory was reallocated between forward and backward: pass graphs=False")
        call, recorder, saved = ctx.call, ctx.call.graphs.recorder, ctx.saved_tensors[0]
        with call.graphs.lock, recorder.random_numbers_from(ctx.random_state) if call.draws_again else nullcontext():
            recorder.take_turn()
            return None, *call.layer.backward(call.context, saved, grads)
