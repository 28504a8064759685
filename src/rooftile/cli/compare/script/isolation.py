"""Keep a script's trainers from saving, deleting, pushing or reporting anything."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from wrapt import wrap_function_wrapper

# A callback is a tracker if its class or a base of it is in one of these packages, or is one of these classes.
_TRACKERS = (
    "transformers.integrations",
    *("trl.trainer.callbacks.LogCompletionsCallback", "trl.trainer.callbacks.WeaveCallback"),
    *("aim", "clearml", "codecarbon", "comet_ml", "dvclive", "mlflow", "neptune", "swanlab", "trackio", "wandb"),
)
# A script's own callbacks report and save at these events.
_WITHHELD_EVENTS = "on_log", "on_save", "on_push_begin", "on_train_end"


def isolate_trainers(module: Any, scratch: Path, plain: bool, notes: list[str]) -> None:
    """Wrap the `Trainer` in `module`, which is `transformers.trainer`.

    Each trainer's `output_dir` becomes `scratch`.
    """
    scratch.mkdir()
    refused = (*_TRACKERS, "rooftile") if plain else _TRACKERS
    wrap_function_wrapper(module.Trainer, "__init__", partial(_build, module, scratch))
    wrap_function_wrapper(module.Trainer, "train", partial(_train, module, scratch, notes))
    wrap_function_wrapper(module.CallbackHandler, "add_callback", partial(_add_callback, refused))
    wrap_function_wrapper(module.CallbackHandler, "call_event", _call_event)


def _build(module: Any, scratch: Path, build: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
    call = inspect.signature(build).bind(*args, **kwargs)
    settings = call.arguments["args"] = call.arguments.get("args") or module.TrainingArguments("tmp_trainer")
    # Through these links the script can still find a checkpoint to resume from.
    for checkpoint in Path(settings.output_dir).glob("checkpoint-*"):
        if not (link := scratch / checkpoint.name).is_symlink():
            link.symlink_to(checkpoint.resolve())
    settings.output_dir, settings.push_to_hub, settings.report_to = str(scratch), False, []
    if hasattr(settings, "log_completions_hub_repo"):
        settings.log_completions_hub_repo = None
    build(*call.args, **call.kwargs)
    trainer._save_checkpoint = trainer.save_model = trainer.push_to_hub = _do_nothing


def _train(
    module: Any, scratch: Path, notes: list[str], train: Callable[..., Any], trainer: Any, args: Any, kwargs: Any
) -> Any:
    call = inspect.signature(train).bind(*args, **kwargs)
    checkpoint = call.arguments.get("resume_from_checkpoint")
    if checkpoint is True and not (checkpoint := module.get_last_checkpoint(str(scratch))):
        notes.append("The script asks to resume, but has no checkpoint, so both runs start from the beginning.")
    if checkpoint:
        checkpoint = str(Path(checkpoint).resolve())
        notes.append(f"Both runs resume from {checkpoint}, and count their steps from there.")
    call.arguments["resume_from_checkpoint"] = checkpoint
    # From here on, nothing that is written to the scratch folder or deleted from it can reach a real checkpoint.
    for link in filter(Path.is_symlink, scratch.iterdir()):
        link.unlink()
    trainer.model.save_pretrained = trainer.model.push_to_hub = _do_nothing
    return train(*call.args, **call.kwargs)


def _add_callback(refused: tuple[str, ...], add: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    callback = args[0] if args else kwargs["callback"]
    kinds = (callback if isinstance(callback, type) else type(callback)).__mro__
    if not any(f"{kind.__module__}.{kind.__name__}.".startswith(f"{name}.") for kind in kinds for name in refused):
        add(callback)


def _call_event(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    event, _, _, control = args
    return control if event in _WITHHELD_EVENTS else call(*args, **kwargs)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
