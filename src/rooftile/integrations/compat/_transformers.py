"""The insides of transformers' models, masks, checkpointing, generation and quantisers."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn import Module

from rooftile.integrations.compat._modules import replacing
from rooftile.integrations.compat._origins import callers

#: The instance attribute that the `loss_function` property returns, if it is set.
LOSS_FUNCTION = "_loss_function"
#: Closure variables of the forward that transformers' tensor parallelism installs: the style, and the wrapped forward.
PARALLEL_STYLE, PARALLEL_INNER_FORWARD = "self", "original_forward"
#: The config's attribute that names its functions in the attention and mask interfaces.
IMPLEMENTATION = "_attn_implementation"
MASKS_MODULE = "transformers.masking_utils"
#: Closure variables of the mask functions in `MASKS_MODULE`.
MASK_PARTS, MASK_INNER = "mask_functions", "mask_function"
MASK_WINDOW, MASK_DOCUMENTS, MASK_BLOCKS = "sliding_window", "packed_sequence_mask", "block_sequence_ids"
#: The config's attribute that names its function in the experts interface, the method that those functions call for
#: the activation, and the interface's name in the closure of an experts module's forward.
EXPERTS_IMPLEMENTATION, APPLY_GATE, EXPERTS_INTERFACE = "_experts_implementation", "_apply_gate", "experts_interface"
#: A layer's attributes that say whether transformers checkpoints it, and with which function.
CHECKPOINTING = "gradient_checkpointing", "_gradient_checkpointing_func"


def passes_cache(kwargs: dict[str, Any]) -> bool:
    """Whether a model's call is given a cache, under any name that a release or an architecture has for it."""
    return any(kwargs.get(name) is not None for name in ("cache", "past_key_values", "cache_params"))


def kept_in_fp32(model: Module) -> list[str]:
    """List the substrings that mark, by name, the parameters that stay in fp32 when the model is loaded in bf16."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def is_layer(module: Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def is_plain_checkpoint(function: Any) -> bool:
    """Whether a layer's function for checkpointing is PyTorch's, with no policy, offloading or debugging."""
    settings = getattr(function, "keywords", {}).keys()
    return getattr(function, "func", function) is torch.utils.checkpoint.checkpoint and settings <= {"use_reentrant"}


def checkpoints_around_forward(function: Any) -> bool:
    """Whether what transformers checkpoints is the layer's whole call, as in 5.17, and not its class's forward."""
    return isinstance(getattr(function, "func", None), MethodType)


def without_warnings_of(forward: Any) -> AbstractContextManager[None]:
    """Within the block, silence a forward's `warning_once`, so that the user's own call still gets the warning."""
    logger = inspect.unwrap(forward).__globals__.get("logger")
    return nullcontext() if logger is None else replacing(logger, warning_once=lambda *args, **kwargs: None)


def called_by_generate() -> bool:
    methods = (frame for frame in callers() if frame.f_code.co_name == "generate")
    return any(frame.f_globals.get("__name__", "").startswith("transformers.") for frame in methods)


def generation_settings(model: Any, given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that `generate` would follow under this config, and transformers' defaults among them."""
    defaults = given._get_default_generation_params()
    layered = defaults, model.generation_config.to_dict(), given.to_dict()
    return {name: x for settings in layered for name, x in settings.items() if x is not None}, defaults


def saves_only_adapters(model: Module) -> bool:
    """Whether `add_adapter` or `load_adapter` has run on the model, so that `save_pretrained` saves only adapters."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def forget_conversions(model: Module) -> None:
    """Have `save_pretrained` write the architecture's usual names, and not undo what a quantiser did while loading."""
    vars(model).pop("_weight_conversions", None)
