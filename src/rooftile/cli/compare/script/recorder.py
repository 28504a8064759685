"""Record the loss, the time and the tokens of each step that a trainer takes."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from wrapt import wrap_function_wrapper

from rooftile.bench.timing import synchronize
from rooftile.cli.compare.script.records import Record, RecordedStep
from rooftile.runtime.devices import device_name

# The time of a step is counted from the latest of these events, so it covers loading data but not evaluation.
_CLOCK_EVENTS = "on_train_begin", "on_epoch_begin", "on_step_end", "on_evaluate"


@dataclass
class _Sums:
    """Sums over one step's micro-batches. They stay on the device, so that recording does not wait for it."""

    loss: Tensor | float = 0.0
    tokens: Tensor | int = 0
    checksum: Tensor | int = 0
    #: Whether `compute_loss` drew random numbers. This stays None if the trainer never calls that method.
    random_in_loss: bool | None = None
    random_in_step: bool = False


class StepRecorder:
    """Fills in `record`, and calls `stop` once it has `steps` steps or training is over."""

    def __init__(self, trainer: Any, record: Record, steps: int, stop: Callable[[], None]) -> None:
        self._trainer, self._record, self._steps, self._stop = trainer, record, steps, stop
        self._device: torch.device = trainer.args.device
        self._sums, self._start, self._in_step = _Sums(), 0.0, False

    def attach(self) -> None:
        # A callback would not do: the clock has to stop before every other callback, and start after them all.
        wrap_function_wrapper(self._trainer.callback_handler, "call_event", self._call_event)

    def _call_event(self, call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        event = args[0]
        if event == "on_step_end":
            self._finish_step()
        control = call(*args, **kwargs)
        if event == "on_train_begin":
            self._begin()
        if len(self._record.steps) == self._steps or control.should_training_stop or event == "on_train_end":
            self._stop()
        if event in _CLOCK_EVENTS:
            synchronize(self._device)
            self._start = time.perf_counter()
        return control

    def _begin(self) -> None:
        trainer, record = self._trainer, self._record
        # With `auto_find_batch_size`, training begins again after it has run out of memory.
        if not record.job:
            wrap_function_wrapper(trainer, "training_step", self._training_step)
            wrap_function_wrapper(trainer, "compute_loss", self._compute_loss)
        record.steps, self._sums = [], _Sums()
        record.job, record.on_cpu = _describe(trainer), self._device.type == "cpu"
        record.steps_per_round = _steps_per_round(trainer.args)
        if not record.on_cpu:
            torch.accelerator.reset_peak_memory_stats(self._device)

    def _training_step(self, step: Callable[..., Tensor], _: Any, args: Any, kwargs: Any) -> Tensor:
        before, self._in_step = self._random_state(), True
        loss = step(*args, **kwargs)
        self._in_step = False
        # The trainer's own log would hide a loss that is not finite.
        self._sums.loss += loss.detach().float()
        self._sums.random_in_step |= not torch.equal(before, self._random_state())
        return loss

    def _compute_loss(self, compute: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        if not self._in_step:
            return compute(*args, **kwargs)
        sums, before = self._sums, self._random_state()
        for ids, mask in _tokens(args[1] if len(args) > 1 else kwargs["inputs"]):
            sums.tokens += mask.sum()
            sums.checksum += (ids.long().square() * mask).sum()
        result = compute(*args, **kwargs)
        sums.random_in_loss = sums.random_in_loss or not torch.equal(before, self._random_state())
        return result

    def _finish_step(self) -> None:
        synchronize(self._device)
        seconds, sums, record = time.perf_counter() - self._start, self._sums, self._record
        random = sums.random_in_step if sums.random_in_loss is None else sums.random_in_loss
        record.steps.append(RecordedStep(float(sums.loss), seconds, int(sums.tokens), int(sums.checksum), random))
        if record.on_cpu:
            record.peak_bytes = max(record.peak_bytes, psutil.Process().memory_info().rss)
        else:
            record.peak_bytes = max(record.peak_bytes, torch.accelerator.max_memory_allocated(self._device))
        self._sums = _Sums()

    def _random_state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        return torch.cat([torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)])


def _tokens(inputs: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Return each tensor of token ids in a micro-batch, with a mask that is false at the padding."""
    masks = {"prompt_ids": "prompt_mask", "completion_ids": "completion_mask"}
    masks |= {name: name.replace("input_ids", "attention_mask") for name in inputs if name.endswith("input_ids")}
    found = []
    for name, mask_name in masks.items():
        if isinstance(ids := inputs.get(name), Tensor):
            mask = inputs.get(mask_name)
            marks_padding = isinstance(mask, Tensor) and mask.shape == ids.shape
            found.append((ids, inputs[mask_name].bool() if marks_padding else torch.ones_like(ids, dtype=torch.bool)))
    return found


def _steps_per_round(settings: Any) -> int:
    """Return how many steps train on one round of samples. In TRL's GRPO and RLOO, that may be more than one."""
    micro_batches = (getattr(settings, "steps_per_generation", None) or 1) * getattr(settings, "num_iterations", 1)
    steps: float = micro_batches / settings.gradient_accumulation_steps
    return math.ceil(steps)


def _describe(trainer: Any) -> dict[str, Any]:
    model, settings = trainer.model, trainer.args
    largest = max((p for p in model.parameters() if p.is_floating_point()), key=torch.numel)
    weights = str(largest.dtype).removeprefix("torch.")
    autocast = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision)
    adapters, quantised = hasattr(model, "peft_config"), bool(getattr(model, "is_loaded_in_4bit", False))
    return {
        "trainer": type(trainer).__name__,
        "model": getattr(model, "name_or_path", None) or type(model).__name__,
        "device": device_name(settings.device),
        "dtype": autocast or weights,
        "weights": weights,
        "lora": adapters and not quantised,
        "qlora": adapters and quantised,
        "learning_rate": settings.learning_rate,
    }
