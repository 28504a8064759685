"""Checkpointing a layer: keep its input, and run it again in backward under PyTorch's `checkpoint`.

The first run builds the autograd graph, so gradients also reach the tensors that a layer leaves for later layers. The
second run, or replay, only recomputes what that graph saved, and stops at the last such tensor. A few costly results
are kept from the first run, and the replay skips their computation.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from rooftile.checkpointing.held import Handle, Held, Hold
from rooftile.checkpointing.offload import Offloader, Parcel
from rooftile.runtime import backends, library

Results = tuple[Any, ...]

_CURRENT: ContextVar["Replay | None"] = ContextVar("replay", default=None)


def current() -> "Replay | None":
    """Return the running layer's `Replay`, or None if that layer is not checkpointed."""
    return None if torch.compiler.is_compiling() or not torch.is_grad_enabled() else _CURRENT.get()


def attention_kept() -> AbstractContextManager[Any]:
    """Return a context in which a checkpointed layer keeps attention's result, so that the replay skips the kernel.

    It works for our kernel and for a vendor's. Use it only around attention with no dropout.
    """
    replay = current()
    return nullcontext() if replay is None or replay.only_input else _KeepAttention(replay)


def leaves_attention_to_pytorch(q: Tensor) -> bool:
    """Whether PyTorch's attention may run on `q`.

    On a GPU in fp32, it may materialise all the scores, which a layer that saves memory must avoid.
    """
    replay = current()
    return q.is_cpu or library.autocast_dtype(q).itemsize == 2 or replay is None or replay.only_input


class Replay:
    """One checkpointed call of one layer: its first run, the tensors that it keeps, and its replay in backward."""

    def __init__(
        self, layer: Callable[..., Any], offloader: Offloader | None, only_input: bool = False, hold: Hold = Held
    ) -> None:
        self._layer, self._offloader, self._hold = layer, offloader, hold
        #: Whether the layer keeps only its input and runs its MLP whole, as under transformers' own checkpointing.
        self.only_input = only_input
        self.is_lean = offloader is not None and offloader.is_last_resort
        #: Notes for the report: what was done to save memory or time, and why anything could not be.
        self.measures: set[str] = set()
        self.shortfalls: set[str] = set()
        self._saves = 0
        #: During the first run, this lists the input and each result of `once`. A result that `may_be_last` comes with
        #: the count of tensors that had been saved by then.
        self._noted: list[tuple[Results, list[Held], int | None]] = []
        #: After the first run, this lists the input and those results, with a `_Here` or a `_Place` for each tensor.
        self._kept: list[Results | None] = []
        self._parcel: Parcel | None = None
        self._remaining: Iterator[Results | None] | None = None

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._requires_grad, self._arguments = input.requires_grad, _snapshot(args, kwargs)
        self._device, self._backend = input.device, backends.requested(input.device)
        self._note((input,))
        # PyTorch keeps the function and its arguments, so it is given only a tensor that tells it the device.
        first, errors = [lambda: self._run_first(input, args, kwargs)], list[BaseException]()

        def run(_: Tensor) -> Any:
            if not first:
                return self._run_again()
            try:
                return first.pop()()
            except BaseException as error:
                # The error is raised outside `checkpoint`. If it passed through that function, PyTorch 2.11 would leave
                # its saved-tensor hooks on for as long as the error is held.
                return errors.append(error)

        try:
            # The random state cannot be read during a CUDA graph's capture. The code that replays the graph restores
            # it.
            output = checkpoint(run, input.new_empty(0), preserve_rng_state=self._hold is Held, **_HOW)
            if errors:
                raise errors.pop()
            self._keep_noted()
        finally:
            self._noted.clear()
        return output

    def once(self, compute: Callable[[], Results], may_be_last: bool = False) -> Results:
        """Call `compute` in the first run, and return the same results in the replay.

        With `may_be_last`, the results are kept only if the layer saves another tensor afterwards, since the replay
        otherwise stops before it needs them.
        """
        if self._remaining is not None:
            return next(self._remaining, None) or compute()
        results = compute()
        if not self.only_input:
            self._note(results, self._saves if may_be_last else None)
        return results

    def _note(self, results: Results, saves: int | None = None) -> None:
        self._noted.append((results, [Held(x) for x in results if isinstance(x, Tensor)], saves))

    def _run_first(self, input: Tensor, args: Any, kwargs: Any) -> Any:
        hooks = library.saved_tensor_hooks()
        assert hooks is not None

        def counting(x: Tensor) -> Any:
            self._saves += 1
            return hooks[0](x)

        with self._running(), torch.autograd.graph.saved_tensors_hooks(counting, hooks[1]):
            return self._layer(input, *args, **kwargs)

    def _keep_noted(self) -> None:
        if not self._noted[0][1][0].is_intact:
            raise RuntimeError("a layer that modifies its input in place cannot be checkpointed")
        device, sent = self._noted[0][0][0].device, list[Tensor]()

        def keep(x: Tensor) -> _Here | _Place:
            if self._offloader is None or type(x) is not Tensor or x.device != device or not x.numel():
                return _Here(self._hold(x.detach()))
            sent.append(x)
            return _Place(len(sent) - 1)

        for results, held, saves in self._noted:
            needed = saves != self._saves and all(x.is_intact for x in held)
            self._kept.append(tuple(keep(x) if isinstance(x, Tensor) else x for x in results) if needed else None)
        if self._offloader is not None and sent:
            self._parcel = self._offloader.send(sent)

    def _run_again(self) -> None:
        fetched = [] if self._parcel is None else self._parcel.fetch()

        def restore(x: Any) -> Any:
            return x.handle.get().detach() if isinstance(x, _Here) else fetched[x] if isinstance(x, _Place) else x

        self._remaining = iter([results and tuple(map(restore, results)) for results in self._kept])
        try:
            (input,), (args, kwargs) = next(self._remaining) or (), _snapshot(*self._arguments)
            same = backends.requested(self._device) == self._backend
            with self._running(), nullcontext() if same else backends.use_backend(self._backend):
                self._layer(input.requires_grad_(self._requires_grad), *args, **kwargs)
        finally:
            self._remaining = iter(())

    @contextmanager
    def _running(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_HOW: dict[str, Any] = {"use_reentrant": False, "early_stop": True}


class _Here(NamedTuple):
    """A kept tensor that stays on its device."""

    handle: Handle


class _Place(int):
    """Index into the offloaded tensors."""


def _snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copy the lists and dicts among the arguments.

    Layers pass values to each other in such containers, and a replay must see them as they were in the first run.
    """

    def frozen(x: Any) -> Any:
        return copy.copy(x) if isinstance(x, list | MutableMapping) else x

    return tuple(map(frozen, args)), {name: frozen(x) for name, x in kwargs.items()}


class _KeepAttention(TorchDispatchMode):
    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "attention" not in op.name():
            return op(*args, **kwargs or {})
        self.replay.measures.add("attention runs once")
        return self.replay.once(lambda: op(*args, **kwargs or {}))
