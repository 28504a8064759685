"""Planning a trainer's optimiser steps: merging their micro-batches, and redoing a step that runs out of memory."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rooftile.integrations.compat import _modules, _origins, _trainer, _trl
from rooftile.integrations.trainer import known
from rooftile.integrations.trainer.walks import Walks
from rooftile.integrations.transformers import decoder, ranks, readers
from rooftile.integrations.transformers.merging import Window
from rooftile.integrations.transformers.planning import Planner
from rooftile.layer.step import Step
from rooftile.runtime import memory

# Adam keeps two fp32 moments for each weight.
_STATE_BYTES = 8


class Steps:
    """Wraps a few of a trainer's methods, to plan, merge and redo its steps. `uninstall` removes the wrappers."""

    def __init__(self, trainer: Any, planner: Planner, merges: bool, not_merged: str, was_asked_for_auto: bool) -> None:
        self._trainer, self._planner = trainer, planner
        self._merges, self._not_merged, self._was_asked_for_auto = merges, not_merged, was_asked_for_auto
        self._is_watched = known.why_micro_batches_are_watched(trainer) is not None
        self._parameters: list[Tensor] = list(trainer.model.parameters())
        self._to_lend, self._walks = known.weights_to_lend(trainer), Walks()
        self._ranks = ranks.Ranks(trainer.args.device if trainer.args.world_size > 1 else None)
        #: The step's batches as they were fetched, and the prepared inputs of those that the trainer has reached.
        self._batches: list[Any] = []
        self._prepared: list[Any] = []
        self._window: Window | None = None
        self._step = Step((), None)
        self._may_redo = False
        #: The trainer's counters and metrics from before the running micro-batch's loss, which a redo restores.
        self._counters: Any = None
        #: While a micro-batch runs, the function that prepares its inputs.
        self._preparing: Callable[..., Any] | None = None
        #: A cached version of the model's `num_parameters`, so that it walks the modules only once in a step.
        self._count_parameters: Any = None
        wrappers: list[Any] = [self._get_batch_samples, self._training_step, self._prepare_inputs]
        pairs = list(zip(_trainer.WRAPPED_METHODS, wrappers, strict=True))
        if "floating_point_ops" not in vars(trainer) and hasattr(trainer.model, "num_parameters"):
            pairs.append(("floating_point_ops", self._floating_point_ops))
        if _trainer.CLIPPING_METHOD not in vars(trainer) and hasattr(trainer, _trainer.CLIPPING_METHOD):
            pairs.append((_trainer.CLIPPING_METHOD, self._clip))
        self._methods: dict[str, Any] = {name: partial(wrapper, getattr(trainer, name)) for name, wrapper in pairs}
        vars(trainer).update(self._methods)

    def uninstall(self) -> None:
        """Remove our wrappers. One that other code has wrapped since stays, and only passes its calls on."""
        for name, method in self._methods.items():
            if vars(self._trainer).get(name) is method:
                del vars(self._trainer)[name]
        self._forget_step()
        self._planner.forced, self._planner.awaited = None, 0

    def _get_batch_samples(self, fetch: Any, *args: Any, **kwargs: Any) -> Any:
        fetched = fetch(*args, **kwargs)
        self._forget_step()
        self._batches, self._count_parameters = list(fetched[0]), None
        return fetched

    def _training_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        number = len(self._prepared)
        if number >= len(self._batches) or inputs is not self._batches[number]:
            return step(model, inputs, *args, **kwargs)
        if number == 0:
            self._begin()
        run = partial(self._run, model, lambda: step(model, inputs, *args, **kwargs))
        try:
            loss = run(number, self._prepare_and_note)
        except Exception as error:
            if not (self._may_redo and len(self._prepared) > number and memory.has_run_out(error)):
                raise
        else:
            return self._ended(loss)
        # The redo is outside the `except` block, so that the error and the tensors in its traceback have been freed.
        return self._ended(self._redo(run))

    def _prepare_inputs(self, prepare: Any, inputs: Any) -> Any:
        preparing, self._preparing = self._preparing, None
        return prepare(inputs) if preparing is None else preparing(partial(prepare, inputs))

    def _floating_point_ops(self, count: Any, inputs: Any) -> Any:
        model = self._trainer.model
        self._count_parameters = self._count_parameters or cache(model.num_parameters)
        with _modules.replacing(model, num_parameters=self._count_parameters), self._walks.remembered():
            return count(inputs)

    def _clip(self, clip: Any, *args: Any, **kwargs: Any) -> Any:
        with self._walks.remembered():
            return clip(*args, **kwargs)

    def _begin(self) -> None:
        planner, watched = self._planner, known.why_gradients_are_watched(self._parameters)
        self._may_redo = watched is None and self._trainer.args.world_size == 1
        planner.forced = "inputs" if watched and not self._was_asked_for_auto else None
        has_state = bool(getattr(self._trainer.optimizer, "state", None))
        planner.awaited = 0 if has_state else _STATE_BYTES * sum(x.numel() for x in self._parameters if x.requires_grad)
        modules = _modules.within(self._trainer.model)
        watched = watched or known.why_forwards_are_unknown(modules)
        obstacle = (self._not_merged or watched or "") if self._merges else ""
        all_merge, planner.trust = self._ranks.least(self._merges and not obstacle, planner.trust)
        obstacle = obstacle or ranks.ELSEWHERE * (self._merges and not all_merge)
        sharded = self._trainer.model if any(map(_modules.is_sharded, modules)) else None
        self._window = Window(planner, sharded, self._ranks) if all_merge else None
        planner.plan.begin_step(0 if self._window else len(self._batches), obstacle)
        # User code may change the modules, or change a weight through `.data`, which leaves no trace.
        is_left_alone = not (self._is_watched or watched or readers.any_is_hooked(modules))
        self._walks.begin_step(modules if is_left_alone else [])
        self._step = Step(self._to_lend if is_left_alone else (), planner.head_bytes(self._trainer.args.device))

    def _run(self, model: Any, step: Callable[[], Any], number: int, preparing: Callable[..., Any]) -> Any:
        try:
            with self._step.running(number == 0, number + 1 == len(self._batches)), ExitStack() as micro_batch:
                has_run_ahead = self._window is not None and self._window.has_run_ahead
                micro_batch.enter_context(
                    _modules.replacing(model, train=partial(_train, model, model.train, has_run_ahead))
                )
                if isinstance(model, DistributedDataParallel):
                    forward = partial(self._forward_within_ddp, getattr(model, _modules.DDP_FORWARD))
                    micro_batch.enter_context(_modules.replacing(model, **{_modules.DDP_FORWARD: forward}))
                self._preparing = partial(preparing, micro_batch)
                return step()
        finally:
            self._preparing = None

    def _prepare_and_note(self, micro_batch: ExitStack, prepare: Callable[[], Any]) -> Any:
        """Prepare a micro-batch's inputs, and keep a copy for a redo.

        GRPO generates and scores its samples during preparation, which is never merged or redone.
        """
        prepared = prepare()
        following = self._batches[len(self._prepared) + 1 :]
        self._prepared.append(_copy(prepared))
        micro_batch.enter_context(self._walks.remembered())
        self._counters = _trl.counters(self._trainer)
        if self._window is not None:
            foresee = partial(known.upcoming, self._trainer, [prepared, *following])
            micro_batch.enter_context(self._window.running(foresee))
        return prepared

    def _forward_within_ddp(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Redo a forward that runs out of memory. It makes no collective, so the other ranks only wait."""
        may_redo = self._planner.forced is None and not (self._window and self._window.awaits_backward)
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            if not (may_redo and memory.has_run_out(error)):
                raise
        if self._window is not None:
            self._window.give_up()
        self._planner.plan.not_merged = "memory ran out"
        self._free_memory()
        return forward(*args, **kwargs)

    def _free_memory(self) -> None:
        """Keep the least from now until the step ends, and count on less memory in later steps."""
        self._planner.forced = "leanest"
        self._planner.learn()
        decoder.drop_graphs(self._trainer.model)
        gc.collect()
        memory.give_back(self._trainer.args.device)

    def _redo(self, run: Callable[..., Any]) -> Any:
        """Run the step again from its first micro-batch, with no merging and the least activation memory."""
        self._window, self._may_redo = None, False
        self._step.end()
        for parameter in self._parameters:
            parameter.grad = None
        self._free_memory()
        self._step = Step((), self._planner.head_bytes(self._trainer.args.device))
        self._planner.plan.begin_step(len(self._batches), "memory ran out")
        loss = None
        for number, prepared in enumerate(self._prepared):
            _trl.set_counters(self._trainer, self._counters)
            loss = run(number, lambda *_, inputs=prepared: _copy(inputs))
        return loss

    def _ended(self, loss: Tensor) -> Tensor:
        if len(self._prepared) == len(self._batches):
            self._forget_step()
            if known.clears_gradients_unwatched(self._trainer):
                self._walks.clear_gradients_quickly(self._trainer.model)
        return loss

    def _forget_step(self) -> None:
        self._step.end()
        self._walks.end_step()
        self._batches, self._prepared, self._window = [], [], None


def _train(model: Any, train: Callable[[bool], Any], has_run_ahead: bool, mode: bool = True) -> Any:
    """Call `model.train(mode)`, unless every module is already in training mode.

    Setting every module's mode takes as long as a small model's layers, and the GPU is idle meanwhile.
    """
    if not (mode and model.training):
        return train(mode)
    modules = [] if has_run_ahead else _modules.within(model)
    methods = {train, *(type(x).train for x in modules)}
    return model if all(x.training for x in modules) and all(map(_origins.is_library_code, methods)) else train(mode)


def _copy(inputs: Any) -> Any:
    """Copy a batch's dict, because a loss may remove the labels from it."""
    return inputs if not isinstance(inputs, Mapping) else dict(inputs)
