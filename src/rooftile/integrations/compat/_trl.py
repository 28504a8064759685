"""The insides of TRL's heads and trainers."""

from typing import Any

from torch.nn import Module

from rooftile.integrations.compat._origins import callers
from rooftile.integrations.compat._trainer import running_trainer

_CALLING_LIBRARIES = "torch.", "accelerate.", "peft.", "deepspeed.", "rooftile."
#: The autograd Functions through which the trainers run their heads.
TRL_HEAD = "trl.kernels", "ChunkedLogProbFunction"
TRL_DIVERGENCE = "trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"
#: The method of GRPO and RLOO that calls `generate` or vLLM.
GENERATING_METHOD = "_generate_single_turn"


def trl_head_call() -> tuple[Module, Any, Any] | None:
    """If TRL's head is running, return its model, its labels and its shifted labels.

    TRL wraps the model's forward, before or after we do, and calls the decoder itself. Only its frame has the labels.
    """
    for frame in callers():
        if frame.f_code.co_name == "_fused_forward" and frame.f_globals.get("__name__") == "trl.trainer.utils":
            given = frame.f_locals
            return (given["self"], given["labels"], given["shift_labels"]) if given["fused_lm_head"] else None
    return None


def called_for_rewards() -> bool:
    """Whether GRPO or RLOO is calling a reward model, of whose output it keeps only the scores."""
    frames = (x for x in callers() if not x.f_globals.get("__name__", "").startswith(_CALLING_LIBRARIES))
    frame = next(frames, None)
    return (
        frame is not None and frame.f_code.co_name == "_calculate_rewards" and frame.f_globals["__name__"][:4] == "trl."
    )


def compares_log_probabilities() -> bool:
    """Whether one of TRL's trainers is running that subtracts one pass's log-probabilities from another's."""
    return hasattr(running_trainer(), "beta")


def scores_a_token_in_several_batches() -> bool:
    """Whether a trainer is running that compares a token's log-probabilities from batches of different rows."""
    args: Any = getattr(running_trainer(), "args", None)
    if not hasattr(args, "steps_per_generation"):
        return bool(getattr(args, "precompute_ref_log_probs", False))
    # RLOO, which has no `loss_type`, always scores its samples beforehand. GRPO does if it uses them in several steps.
    outlive = args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
    return bool(args.beta or outlive or not hasattr(args, "loss_type"))


def learns_only_from_advantages(trainer: Any) -> bool:
    """Whether the loss of GRPO or RLOO has neither a KL term nor an entropy bonus."""
    return not (trainer.beta or getattr(trainer, "_entropy_bonus_enabled", False))


def generated_batches(trainer: Any) -> list[Any] | None:
    """Return the micro-batches that GRPO or RLOO will train on before it generates again, from the running one on."""
    if (buffered := getattr(trainer, "_buffered_inputs", None)) is None:
        return None
    return list((buffered * trainer.num_iterations)[trainer._step % (len(buffered) * trainer.num_iterations) :])


def counters(trainer: Any) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return what a TRL trainer has counted and collected for its log."""
    names = "_step", "_total_train_tokens", "_current_train_step_time"
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    return {name: x for name, x in vars(trainer).items() if name in names}, {k: list(v) for k, v in metrics.items()}


def set_counters(trainer: Any, counted: tuple[dict[str, Any], dict[str, list[Any]]]) -> None:
    vars(trainer).update(counted[0])
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    metrics.clear()
    metrics.update({name: list(values) for name, values in counted[1].items()})


def frozen_models(trainer: Any) -> dict[str, Module]:
    """Return the reference, teacher and reward models that a trainer runs beside the trained model."""
    found = {name: getattr(trainer, name, None) for name in ("ref_model", "teacher_model")}
    found |= {f"teacher_models[{key!r}]": x for key, x in getattr(trainer, "teacher_models", {}).items()}
    found |= {f"reward_funcs[{i}]": x for i, x in enumerate(getattr(trainer, "reward_funcs", ()))}
    # A model may be its own teacher.
    trained = set(trainer.model.modules())
    return {name: x for name, x in found.items() if isinstance(x, Module) and trained.isdisjoint(x.modules())}
