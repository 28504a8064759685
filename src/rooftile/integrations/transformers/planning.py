"""`checkpoint="auto"`: choosing, for each call, how much each layer keeps."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.checkpointing.held import Held
from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers.report import ChosenPlan
from rooftile.layer import costs, step
from rooftile.layer.costs import Cost
from rooftile.layer.keeping import Level
from rooftile.layer.spec import LayerSpec
from rooftile.ops.head import chunks
from rooftile.ops.moe import packed
from rooftile.runtime import host_memory, library, memory

#: This share of the memory is left free, for fragmentation and for CUDA graphs. With several ranks the margin is
#: larger, because a backward that runs out of memory cannot be redone.
MARGIN, MARGIN_OF_A_RANK = 0.1, 0.25
#: Each time that memory runs out, the memory that later plans count on is multiplied by this.
LESSON = 0.7
# Before a layer has been measured, it is taken to save this many times its input.
_GUESS = 64
# For each logit, transformers' loss holds the logit, an fp32 copy, its log-softmax, and their gradients.
_LOGIT_BYTES = 16
# The embeddings, the last norm's input and result, and their gradients have the padded batch's size.
_PADDED_COPIES = 6
# The smallest workspace for a head. With less, reading the weight for each chunk would take longer than the matmuls.
_LEAST_HEAD_BYTES = 2**27


class Load(NamedTuple):
    """The sizes of one call of a decoder's layers, from which its memory is estimated."""

    layers: Sequence[Module]
    #: The spec of each layer that is closed and runs our attention.
    specs: dict[Module, LayerSpec]
    #: An empty tensor with the hidden states' dtype and device.
    like: Tensor
    width: int
    #: The tokens that the layers compute, the length of a row, and the tokens of the padded batch.
    tokens: int
    length: int
    padded: int
    #: The tokens that the head gets at a time, and whether it is fused.
    head_tokens: int
    fused_head: bool
    graphs: bool = False

    @property
    def input_bytes(self) -> int:
        return self.tokens * self.width * self.like.itemsize


class Planner:
    """Plans one patched model's memory. Only the layers of its language model are planned."""

    def __init__(self, model: Any, limit: int | None, head_in_fp8: bool) -> None:
        self.limit, self.plan = limit, ChosenPlan()
        #: The share of the free memory that plans count on.
        self.trust = 1.0
        #: A level that all layers get, whatever would fit. "leanest" stands for the available level that keeps the
        #: least.
        self.forced: Any = None
        #: The bytes of an optimiser's state that does not exist yet.
        self.awaited = 0
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        self._classes = int(getattr(head, "out_features", 0))
        self._head_trains = head is not None and any(x.requires_grad for x in head.parameters())
        self._head_in_fp8 = head_in_fp8
        self._parameters = [weakref.ref(x) for x in model.parameters()]
        #: Measurements for each kind of layer that has no closed spec: the tokens, the row length and the saved bytes
        #: of calls of various sizes.
        self._measured: dict[Hashable, dict[Hashable, tuple[int, int, int]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parameters": []}

    def levels(self, load: Load) -> tuple[list[Level], set[Module]]:
        """Return each layer's level, and the layers whose saved tensors should be counted in this call."""
        found, (room, taken, total) = self._costs(load), self._room(load.like.device, load.layers)
        beside, at_the_end = self._reserve(load, found)
        # If the end of backward may not fit either, only the leanest plan will do: it has no graphs and their buffers.
        chosen = costs.levels_within(found, room - beside if at_the_end <= room else 0, leanest := self._leanest(load))
        to_measure = set[Module]()
        if self.forced is not None:
            chosen = [leanest if self.forced == "leanest" else self.forced] * len(found)
        else:
            to_measure = self._keep_for_measuring(load, found, chosen, room - self._reserve(load, [])[0])
        self.plan.levels, self.plan.total_bytes = Counter(chosen), total
        self.plan.peak_bytes = int(taken + max(beside + costs.kept_bytes(found, chosen), at_the_end))
        return chosen, to_measure

    def fits(self, load: Load, level: Level) -> bool:
        """Whether a call fits with all its layers at this level."""
        found = self._costs(load)
        known = all(x in load.specs or _kind(x, load) in self._measured for x in load.layers)
        beside, at_the_end = self._reserve(load, found)
        need = max(beside + costs.kept_bytes(found, [level] * len(found)), at_the_end)
        return known and self.forced is None and need <= self._room(load.like.device, load.layers)[0]

    def room(self, device: torch.device) -> float:
        """Return the bytes that new tensors may take."""
        return self._room(device)[0] - (running.held_bytes if (running := step.current()) else 0)

    def head_bytes(self, device: torch.device) -> int | None:
        """Bound the workspace of a step's heads, if their default would take much of what is left."""
        share = int(self._room(device)[0] - self.awaited) // 4 if self.forced != "leanest" else 0
        return None if share >= chunks.PER_TOKEN_BYTES else max(share, _LEAST_HEAD_BYTES)

    def learn(self) -> None:
        """Note that memory has run out, so that later plans count on less."""
        self.trust *= LESSON
        self.plan.redone += 1

    def is_unmeasured(self, layer: Module, load: Load) -> bool:
        return layer not in load.specs and _size_class(load) not in self._measured.get(_kind(layer, load), ())

    def measuring(self, layer: Module, load: Load, function: Callable[[], Any]) -> Any:
        """Call a layer's function, and note how much it saves beside its own weights."""
        weights, sizes = {_address(x) for x in layer.parameters()}, dict[Hashable, int]()

        def pack(x: Tensor) -> Held:
            if not isinstance(x, packed.PackedStack) and _address(x) not in weights:
                sizes[_address(x)] = x.untyped_storage().nbytes() if _is_plain(x) else x.numel() * x.itemsize
            return Held(x)

        with torch.autograd.graph.saved_tensors_hooks(pack, Held.get):
            output = function()
        seen = self._measured.setdefault(_kind(layer, load), {})
        seen[_size_class(load)] = load.tokens, load.length, sum(sizes.values())
        return output

    def _costs(self, load: Load) -> list[Cost]:
        specs = load.specs
        found = [
            costs.counted(specs[x], load.tokens, load.like) if x in specs else self._bound(x, load) for x in load.layers
        ]
        # A capture holds one layer's saved tensors in its pool, and again in a buffer that grows by doubling.
        factor = 1 + 3 * load.graphs / max(1, len(found))
        return [Cost._make(factor * x for x in cost)._replace(working=cost.working) for cost in found]

    def _bound(self, layer: Module, load: Load) -> Cost:
        """Estimate a layer's cost from earlier measurements, scaled up by the count of tokens.

        The rows' length scales it too, since the layer's own attention may save its scores.
        """
        seen = self._measured.get(_kind(layer, load), {}).values()
        bounds = [size * max(1, load.tokens / tokens) * max(1, load.length / length) for tokens, length, size in seen]
        return costs.measured(1.1 * min(bounds, default=_GUESS * load.input_bytes), load.input_bytes)

    def _keep_for_measuring(self, load: Load, found: list[Cost], levels: list[Level], room: float) -> set[Module]:
        """Choose the layers to measure in this call, and adjust `levels` for that.

        The last layer of each kind keeps everything and is measured, if there is room. Until then, the other layers of
        its kind are recomputed.
        """
        last = {_kind(x, load): i for i, x in enumerate(load.layers) if self.is_unmeasured(x, load)}
        for i, layer in enumerate(load.layers):
            if levels[i] in ("all", "mlp") and layer not in load.specs and _kind(layer, load) not in self._measured:
                levels[i] = "layers"
        for i in last.values():
            if costs.kept_bytes(found, [*levels[:i], "all", *levels[i + 1 :]]) <= room:
                levels[i] = "all"
        return {load.layers[i] for i in last.values() if levels[i] == "all"}

    def _reserve(self, load: Load, found: list[Cost]) -> tuple[float, float]:
        """Return the bytes that the step needs beside all that the layers keep, and those that it needs at its end."""
        parameters, running = self._live_parameters(load.layers), step.current()
        gradients = sum(x.numel() * x.itemsize for x in parameters if x.requires_grad and x.grad is None)
        narrow, weights = library.autocast_dtype(load.like).itemsize, self._classes * load.width
        logits = load.head_tokens * self._classes
        # TRL's head takes the larger workspace even if it is frozen.
        largest = chunks.PER_TOKEN_BYTES if self._head_trains or running else chunks.FROZEN_BYTES
        largest = (running and running.head_bytes) or largest
        workspace = min(largest, 2 * narrow * logits) if load.fused_head else _LOGIT_BYTES * logits
        # The head's weight may be cast. Its gradient is summed in fp32, and rounded once the workspace is freed.
        cast, summed = weights * narrow * (narrow != load.like.itemsize), 4 * weights * self._head_trains
        # An FP8 head also holds its weight in both layouts, at a byte an element each.
        cast += 2 * weights * self._head_in_fp8
        head = cast + summed + max(workspace, narrow * weights * self._head_trains)
        working = max((cost.working for cost in found), default=0) + weights * load.like.itemsize * self._head_trains
        working += packed.dequantized_bytes(parameters)
        always = self.awaited + _PADDED_COPIES * load.padded * load.width * load.like.itemsize
        # Backward allocates gradients as it frees the kept tensors. A layer's gradients may be larger than what it
        # kept, so one layer's are counted early.
        early = gradients / max(1, len(found))
        return always + max(head, working + early), always + gradients + working

    def _room(self, device: torch.device, layers: Sequence[Module] = ()) -> tuple[float, int, int]:
        """Return the bytes that a plan may count on, those in use and the total, on the device with the least room."""
        parameters, running = self._live_parameters(layers), step.current()
        devices = {x for x in {x.device for x in parameters} if x.type == device.type} or {device}
        # A plan counts the casts that it keeps, and frees any others that the step still holds.
        casts = running.held_bytes // len(devices) if running and device.type != "cpu" else 0
        several = torch.distributed.is_available() and torch.distributed.is_initialized()
        margin, rooms = MARGIN_OF_A_RANK if several and torch.distributed.get_world_size() > 1 else MARGIN, []
        for used, free, total in map(memory.of, devices):
            if used is None:
                used = sum(packed.stored_bytes(x) * (1 + (x.grad is not None)) for x in parameters)
            used, free = used - casts, free + casts
            room = free - margin * (used + free)
            if self.limit is not None:
                room, total = min(room, self.limit - used), min(total, self.limit)
            rooms.append((self.trust * room, used, total))
        return min(rooms)

    def _leanest(self, load: Load) -> Level:
        """Return the available level that keeps the least: "offload" if the host has room, and otherwise "inputs".

        Offloading needs pinned buffers for about three times each layer's input, and each buffer is rounded up.
        """
        needed = 8 * len(load.layers) * load.input_bytes
        return "offload" if load.like.is_cuda and 2 * needed < host_memory.available() else "inputs"

    def _live_parameters(self, layers: Sequence[Module]) -> list[Tensor]:
        """Return the model's parameters.

        Listing them takes longer than a small layer, so the list is cached until one of them is freed.
        """
        found = [x for reference in self._parameters if (x := reference()) is not None]
        if len(found) < max(1, len(self._parameters)):
            found = list({id(x): x for x in (*found, *(x for y in layers for x in y.parameters()))}.values())
            self._parameters = [weakref.ref(x) for x in found]
        return found


def _kind(layer: Module, load: Load) -> Hashable:
    return (
        type(layer),
        *map(type, _modules.children(layer).values()),
        load.like.dtype,
        library.autocast_dtype(load.like),
    )


def _size_class(load: Load) -> Hashable:
    return load.tokens.bit_length(), load.length.bit_length()


def _is_plain(x: Tensor) -> bool:
    return x.layout == torch.strided and not hasattr(x, "__tensor_flatten__") and not isinstance(x, packed.PackedStack)


def _address(x: Tensor) -> Hashable:
    return x.untyped_storage().data_ptr() if _is_plain(x) else id(x)
