"""The callback, which patches a trainer's models and plans its steps."""

import sys
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

from torch.nn import Module
from transformers import TrainerCallback

from rooftile.integrations.compat import _modules, _trainer, _trl
from rooftile.integrations.trainer import known, optimizers, rollouts
from rooftile.integrations.trainer.steps import Steps
from rooftile.integrations.transformers import checkpointing, forwards, fp8
from rooftile.integrations.transformers.head import ModelPatch
from rooftile.integrations.transformers.patching import PatchReport, check_options, patch
from rooftile.integrations.transformers.planning import Planner
from rooftile.integrations.trl.hooks import patch_trl
from rooftile.runtime import memory

#: One patch from each model that a callback has patched. A model with no patch in this set was patched by the user, and
#: is left alone.
_FROM_CALLBACKS: WeakSet[forwards.Patch] = WeakSet()


class RooftileCallback(TrainerCallback):  # type: ignore[misc]
    """Patches the trainer's model and any reference, teacher or reward model, and reports after the first step.

    It takes the keywords of `rooftile.patch`. For one of TRL's trainers it also calls `rooftile.patch_trl`. Logits are
    skipped only in the calls that Trainer makes for a loss alone, unless `head=True` is given. Where the trainer has
    checkpointing on, `checkpoint` defaults to "auto".

    Args:
        merge_batches: The layers run once for as many of a step's micro-batches as fit in memory.
        sampling: GRPO and RLOO get their completions from `rooftile.sample`, where they would call `generate`.
        optimizer: The trainer gets `rooftile.optim.AdamW` where it would build PyTorch's, with the same arithmetic.
            "compensated" also keeps the small updates of 16-bit weights. "compact" does that, holds fp32 weights in
            bf16, and keeps the moments in 8 bits.
    """

    def __init__(
        self, *, merge_batches: bool = True, optimizer: optimizers.Choice = True, sampling: bool = True, **options: Any
    ) -> None:
        # The options are checked here, so that a mistake is reported before a model is loaded.
        check_options(options)
        optimizers.check(optimizer)
        for name, value in {"merge_batches": merge_batches, "sampling": sampling}.items():
            if value not in (True, False):
                raise TypeError(f"{name} must be True or False, got {value!r}")
        self.options, self.merge_batches, self.optimizer, self.sampling = options, merge_batches, optimizer, sampling
        self._stepping: optimizers.Stepping | None = None
        #: Closing this takes our wrapper off the trainer's method for generating.
        self._generating = ExitStack()
        self._steps: Steps | None = None
        #: The trained model's report. It is None until the callback patches that model, or if the user has patched it.
        self.report: PatchReport | None = None
        self._notes: list[str] = []

    def attach(self, trainer: Any) -> None:
        """Add this callback to a trainer that is already built, unless the trainer has a `RooftileCallback`."""
        if not (others := _callbacks_of(trainer)):
            trainer.add_callback(self)
            self._join(trainer)
        elif isinstance(self.optimizer, str) and others[-1].optimizer != self.optimizer:
            raise ValueError(f"pass optimizer={self.optimizer!r} to the RooftileCallback that the trainer already has")

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self._join(_trainer.running_trainer())

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # By now the trainer may have built a new model or a reference, or applied Liger.
        self._patch(trainer := _trainer.running_trainer())
        if _callbacks_of(trainer)[-1] is self:
            self._stepping = optimizers.Stepping(trainer, self.optimizer)
            self._notes += self._stepping.notes()
        if self.report is not None and (planner := checkpointing.planner_of(trainer.model)) is not None:
            self._plan_steps(trainer, planner)
        if self.report is not None and (wrapper := rollouts.wrapper_for(trainer, self.sampling)) is not None:
            self._generating.enter_context(_modules.replacing(trainer, **{_trl.GENERATING_METHOD: wrapper}))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._print_once(args, state)
        if self._steps and (control.should_evaluate or control.should_save):
            memory.give_back(args.device)

    def on_train_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        has_planned = self._steps is not None
        self._leave_trainer()
        if has_planned:
            memory.give_back(args.device)

    def _join(self, trainer: Any) -> None:
        if _callbacks_of(trainer)[-1] is self:
            optimizers.offer(trainer, self.optimizer)
        self._patch(trainer)

    def _plan_steps(self, trainer: Any, planner: Planner) -> None:
        if (unknown := known.why_steps_are_unknown(trainer)) is not None:
            planner.plan.begin_step(trainer.args.gradient_accumulation_steps * self.merge_batches, unknown)
            return
        not_merged = known.why_not_merged(trainer, bool(self.options.get("fp8"))) or ""
        was_asked_for_auto = bool({"checkpoint", "memory_limit"} & self.options.keys())
        self._steps = Steps(trainer, planner, self.merge_batches, not_merged, was_asked_for_auto)

    def _leave_trainer(self) -> None:
        self._generating.close()
        for installed in filter(None, [self._steps, self._stepping]):
            installed.uninstall()
        self._steps = self._stepping = None

    def _print_once(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        if self._notes and state.is_world_process_zero:
            print("", *self._notes, *[self.report] * bool(self.report), sep="\n", file=sys.stderr)
        self._notes = []

    on_evaluate = on_predict = _print_once

    def _patch(self, trainer: Any) -> None:
        self._leave_trainer()
        if _callbacks_of(trainer)[-1] is not self:
            return
        self._notes, self.report, options = [], None, dict(self.options)
        if _checkpoints(trainer) and known.why_steps_are_unknown(trainer) is None:
            options.setdefault("checkpoint", "auto")
        if options.get("head", True) and any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
            try:
                patch_trl()
            except RuntimeError as error:
                self._notes.append(f"rooftile: TRL's head is not fused, because {error}")
        if options.get("fp8"):
            options["fp8"], notes = _fp8_that_cancels(trainer, options["fp8"])
            self._notes += notes
        self.report = _patched(trainer.model, options)
        done = "patched" if self.report else "left alone, as the program has patched it"
        self._notes.append(f"rooftile: the model of this {type(trainer).__name__} is {done}")
        for name, model in _trl.frozen_models(trainer).items():
            # A reference model must round as the trained model does. A teacher is a different model, to which lower
            # precision would only add noise.
            if name == "ref_model" and self.optimizer == "compact":
                optimizers.narrow_weights(model)
            recipe = options.get("fp8", False) if self.report and name == "ref_model" else False
            if _patched(model, options | {"fp8": recipe, "checkpoint": None, "memory_limit": None}):
                fp8.follow(model, trainer.model)
                self._notes.append(f"rooftile: its {name} is patched")


def _callbacks_of(trainer: Any) -> list[RooftileCallback]:
    return [x for x in trainer.callback_handler.callbacks if isinstance(x, RooftileCallback)]


def _checkpoints(trainer: Any) -> bool:
    return bool(trainer.args.gradient_checkpointing or getattr(trainer.model, "is_gradient_checkpointing", False))


def _fp8_that_cancels(trainer: Any, asked: Any) -> tuple[Any, list[str]]:
    """Return an `fp8` setting under which the passes that the trainer compares round alike.

    If that is not the setting that was asked for, the second result has a note that says so.
    """
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        return False, ["rooftile: FP8 is off, because the reference's log-probabilities are precomputed in 16 bits"]
    if asked is True and hasattr(trainer.args, "num_generations"):
        return "row", ["rooftile: FP8 has a scale for each row, because this trainer scores a token in several batches"]
    return asked, []


def _patched(model: Module, options: dict[str, Any]) -> PatchReport | None:
    earlier = forwards.any_patch(model)
    if earlier is not None and earlier not in _FROM_CALLBACKS:
        return None
    report = patch(model, **options)
    for module in model.modules() if "head" not in options else ():
        if (head := forwards.find(module, ModelPatch)) is not None:
            head.only_for_trainer = True
    if (ours := forwards.any_patch(model)) is not None:
        _FROM_CALLBACKS.add(ours)
    return report
