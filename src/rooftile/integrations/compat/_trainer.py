"""The insides of transformers' Trainer."""

import sys
from typing import Any

from rooftile.integrations.compat._origins import callers
from rooftile.integrations.compat._torch import run_while_tracing

#: The methods through which a trainer fetches a step's batches, runs one of them, and prepares that one's inputs.
WRAPPED_METHODS = "get_batch_samples", "training_step", "_prepare_inputs"
CLIPPING_METHOD = "_clip_grad_norm"
#: The methods that clip the gradients, or that get their norm before the optimiser's step.
CLIPPING_METHODS = CLIPPING_METHOD, "_get_grad_norm", "_run_epoch", "_inner_training_loop"
#: The methods that decide what happens in a step, and those that compute its losses.
STEP_METHODS = *WRAPPED_METHODS, "_run_epoch", "_inner_training_loop"
LOSS_METHODS = "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"


def running_trainer() -> Any:
    """Return the innermost Trainer on the call stack, or None. Trainer does not pass itself to its callbacks."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    methods = (frame for frame in callers() if frame.f_code.co_varnames[:1] == ("self",))
    return next((x for frame in methods if isinstance(x := frame.f_locals.get("self"), kind)), None)


@run_while_tracing
def trainer_takes_only_the_loss() -> bool:
    """Whether the caller is Trainer's own `compute_loss`, and will discard all of the model's output but the loss."""
    frame = next((frame for frame in callers() if frame.f_code.co_name == "compute_loss"), None)
    is_trainers = frame is not None and frame.f_globals.get("__name__") == "transformers.trainer"
    return is_trainers and frame is not None and not frame.f_locals.get("return_outputs")


def uses_first_fsdp(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled) and not getattr(trainer.accelerator, "is_fsdp2", False)
