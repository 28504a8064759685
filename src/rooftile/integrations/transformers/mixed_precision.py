"""Patching a model that accelerate has already prepared for mixed precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import closures


@contextmanager
def wrappers_lifted(model: Module) -> Iterator[None]:
    """Take accelerate's wrappers off, and put them back around the forwards that the block leaves.

    They must stay outermost: they cast every output, which would compute the logits, and `unwrap_model` looks for them
    only there.
    """
    lifted = [(module, autocast) for module in model.modules() if (autocast := _autocast_around(module)) is not None]
    for module, _ in lifted:
        module.forward = vars(module).pop(_modules.UNWRAPPED_FORWARD)
    try:
        yield
    finally:
        for module, autocast in lifted:
            from accelerate.utils import convert_outputs_to_fp32  # type: ignore[import-untyped]

            forward: Any = module.forward
            vars(module)[_modules.UNWRAPPED_FORWARD] = forward
            module.forward = MethodType(convert_outputs_to_fp32(autocast(forward.__func__)), module)


def _autocast_around(module: Module) -> torch.autocast | None:
    """Return the autocast context in accelerate's wrapper, if the module's forward is that wrapper and nothing else."""
    unwrapped = getattr(vars(module).get(_modules.UNWRAPPED_FORWARD), "__func__", None)
    converter = getattr(vars(module).get("forward"), "__wrapped__", None)
    if unwrapped is None or type(converter).__name__ != "ConvertOutputsToFp32":
        return None
    variables = closures.captured(converter.model_forward).values()  # type: ignore[union-attr]
    return next((x for x in variables if isinstance(x, torch.autocast)), None)
