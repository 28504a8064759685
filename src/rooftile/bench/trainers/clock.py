"""The callback that times a trainer's steps. Importing this imports transformers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import TrainerCallback

from rooftile.bench import compiling, timing
from rooftile.bench.steps import kernels
from rooftile.bench.trainers.results import StepKernels, TimedStep
from rooftile.bench.trainers.task import Task
from rooftile.bench.trainers.turn import Turn


class Clock(TrainerCallback):  # type: ignore[misc]
    """Times each step from the end of the one before, so that fetching the batch and logging are included.

    A process keeps its turn from one timed step to the next, and gives it up as soon as it starts to compile.
    """

    def __init__(self, task: Task, turn: Turn, on_timed: Callable[[], object]) -> None:
        self.steps: list[TimedStep] = []
        self.first_step_end = 0.0
        self._task, self._turn, self._on_timed = task, turn, on_timed
        self._start, self._recompiled = 0.0, False
        self._watching, self._tracing = ExitStack(), ExitStack()
        self._trace: Any = None
        self._built = turn.own_seconds()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        timing.synchronize(self._task.device)
        number, plan, end = state.global_step, self._task.plan, self._turn.own_seconds()
        print(f"Step {number} ended at {end - self._built:.2f} s, with {self._reserved_gib():.1f} GiB reserved")
        if number == 1:
            self.first_step_end = end
        if number == plan.warm_up:
            self._watching.enter_context(compiling.watched(self._task.device, self._on_compile))
            if self._task.is_ours:
                self._watching.enter_context(compiling.captures_watched(self._on_compile))
        if plan.is_timed(number):
            self.steps.append(TimedStep(number, 1e3 * (end - self._start), self._recompiled))

        if self._trace is not None:
            control.should_training_stop = True
        elif plan.is_timed(number + 1):
            self._turn.take()
            self._recompiled, self._start = False, self._turn.own_seconds()
        elif plan.is_timed(number) and plan.is_enough(self.steps):
            self._on_timed()
            if self._task.profiled:
                self._turn.take()
                self._recompiled = False
                self._trace = self._tracing.enter_context(kernels.tracing(self._task.device))
            else:
                control.should_training_stop = True
        else:
            self._turn.give_up()
        if control.should_training_stop:
            self.stop()

    def stop(self) -> None:
        # The other processes need not wait while the trace is collected.
        self._turn.give_up()
        self._tracing.close()
        self._watching.close()

    def profile(self) -> StepKernels | None:
        if self._trace is None or self._recompiled:
            return None
        found = kernels.sorted_into_kinds(kernels.traced(self._trace), self._task.is_ours)
        return StepKernels(self.steps[-1].number, found)

    def _reserved_gib(self) -> float:
        device = self._task.device
        return 0 if device.type == "cpu" else torch.accelerator.max_memory_reserved(device) / 2**30

    def _on_compile(self) -> None:
        self._recompiled = True
        self._turn.give_up()
