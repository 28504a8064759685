"""What we know of a trainer's steps: which batches are coming, and whether their work may be moved or done again."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from transformers import TrainerCallback

from rooftile.integrations.compat import _hooks, _origins, _trainer, _trl
from rooftile.integrations.transformers import forwards
from rooftile.integrations.transformers.micro_batches import MicroBatch, Tokens

_TRAINERS = {"transformers.trainer"} | {
    f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "reward", "grpo", "rloo")
}


def own_code_among(trainer: Any, methods: Sequence[str]) -> str | None:
    """Return a reason if the user has overridden or replaced one of these methods of the trainer."""
    for name in methods:
        if hasattr(trainer, name):
            replaced = name in vars(trainer) and not _origins.is_our_wrapper(vars(trainer)[name])
            if replaced or _origins.home(getattr(type(trainer), name, None)) not in _TRAINERS:
                return f"the trainer has its own {name}"
    return None


def has_callback_for(trainer: Any, event: str) -> bool:
    methods = (getattr(x, event) for x in trainer.callback_handler.callbacks)
    return any(getattr(x, "__func__", x) is not getattr(TrainerCallback, event) for x in methods)


def why_steps_are_unknown(trainer: Any) -> str | None:
    """Say why we cannot plan this trainer's steps. The layers must then keep no more than the trainer asked for."""
    if trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1 or _trainer.uses_first_fsdp(trainer):
        return "DeepSpeed, DataParallel or FSDP1 runs the step"
    if getattr(trainer.args, "activation_offloading", False):
        return "the trainer offloads its activations"
    if (own := own_code_among(trainer, _trainer.STEP_METHODS)) is not None:
        return own
    # With several ranks only a model's forward can be redone, so a loss must be known not to need much memory.
    return own_code_among(trainer, _trainer.LOSS_METHODS) if trainer.args.world_size > 1 else None


def why_micro_batches_are_watched(trainer: Any) -> str | None:
    """Name any user code that runs within a step, and so may read the gradients or change the weights."""
    if own := own_code_among(trainer, _trainer.LOSS_METHODS):
        return own
    # GRPO sets `compute_loss_func` to a string, only so that Trainer does not scale the loss.
    if callable(trainer.compute_loss_func):
        return "the trainer has a compute_loss_func"
    if has_callback_for(trainer, "on_substep_end"):
        return "a callback's on_substep_end may read the gradients"
    return None


def clears_gradients_unwatched(trainer: Any) -> bool:
    """Whether the step ends in the model's own `zero_grad`, with no callback between that and the last backward."""
    events = "on_pre_optimizer_step", "on_optimizer_step"
    return trainer.model_wrapped is trainer.model and not any(has_callback_for(trainer, x) for x in events)


def why_forwards_are_unknown(modules: Sequence[Module]) -> str | None:
    """Name any forward that is user code, which may change a weight through `.data` or run a backward of its own."""
    own = [kind for kind in {type(x) for x in modules} if not _origins.is_library_code(kind.forward)]
    for module in (x for x in modules if "forward" in vars(x)):
        if not all(_origins.is_library_code(x) or _origins.is_trls(x) for x in forwards.all_given_to(module)):
            own.append(type(module))
    return f"{own[0].__name__} has a user-defined forward, which may change the weights" if own else None


def why_not_merged(trainer: Any, in_fp8: bool) -> str | None:
    if watcher := why_micro_batches_are_watched(trainer):
        return watcher
    each = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    if each or getattr(trainer.model_wrapped, "static_graph", False) or trainer.accelerator.parallelism_config:
        return "the ranks meet in each micro-batch"
    if trainer.args.torch_compile:
        return "the model is compiled"
    return "FP8's scales depend on the batch" if in_fp8 else None


def why_gradients_are_watched(parameters: Sequence[Tensor]) -> str | None:
    """Say why a step can be neither redone nor merged.

    Redoing a step clears the gradients, and merging adds up several micro-batches' gradients in one backward.
    """
    trained = [x for x in parameters if x.requires_grad]
    if any(map(_hooks.has_gradient_hooks, trained)):
        return "a hook watches a parameter's gradient"
    return "the step begins with gradients" if any(x.grad is not None for x in trained) else None


def weights_to_lend(trainer: Any) -> list[Tensor]:
    """List the fp32 weights that autocast will cast, and whose gradients a matmul may add to."""
    args = trainer.args
    if not (args.bf16 or args.fp16) or trainer.is_fsdp_enabled or trainer.accelerator.parallelism_config:
        return []
    if getattr(trainer.model_wrapped, "static_graph", False):
        return []
    weights = (x.weight for name, x in trainer.model.named_modules() if type(x) is Linear and ".lora_" not in name)
    return [x for x in weights if type(x) is Parameter and x.dtype == torch.float32]


def upcoming(trainer: Any, batches: Sequence[Any]) -> list[MicroBatch]:
    """Predict the decoder's inputs for as many of these batches as possible. The first batch is already prepared."""
    if (generated := _trl.generated_batches(trainer)) is not None:
        return [_sampled(x, _trl.learns_only_from_advantages(trainer)) for x in generated[: len(batches)]]
    return [MicroBatch(Tokens(*map(x.get, Tokens._fields)), _labels(x)) for x in takewhile(_has_tokens, batches)]


def _sampled(batch: Any, may_be_idle: bool) -> MicroBatch:
    ids, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
    labels = ids.where(F.pad(batch["completion_mask"], (batch["prompt_ids"].shape[1], 0)) != 0, -100)
    idle = (batch["advantages"].reshape(len(ids), -1) == 0).all(1).tolist() if may_be_idle else []
    return MicroBatch(Tokens(ids, mask), labels, idle if any(idle) else None)


def _labels(batch: Any) -> Tensor | None:
    ids, labels, completion = batch["input_ids"], batch.get("labels"), batch.get("completion_mask")
    if labels is None and isinstance(completion, Tensor) and completion.shape == ids.shape:
        labels = ids.where(completion != 0, -100)
    return labels if isinstance(labels, Tensor) and labels.shape == ids.shape and "shift_labels" not in batch else None


def _has_tokens(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        return False
    return all(isinstance(batch.get(name), Tensor | None) for name in Tokens._fields)
