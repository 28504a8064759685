"""The insides of PEFT's layers."""

from typing import Any

from torch.nn import Module

from rooftile.integrations.compat._origins import callers
from rooftile.integrations.compat._torch import run_while_tracing

#: The attributes of a PEFT layer that say which adapters are active, and their scales.
PEFT_SWITCHES = "_disable_adapters", "_active_adapter", "scaling"


def adapters_at_work(model: Module) -> Any:
    """Return whether adapters are disabled and which are active, or None if the model has none.

    Only the first adapted layer is read, since a trainer switches all layers together.
    """
    layer = next((vars(x) for x in model.modules() if PEFT_SWITCHES[0] in vars(x)), None)
    return layer and (layer["_disable_adapters"], str(layer.get("_active_adapter")))


def all_adapters_are_enabled(modules: list[Module]) -> bool:
    """Whether some of these modules have adapters, and none has them disabled."""
    return {x.__dict__.get(PEFT_SWITCHES[0]) for x in modules} - {None} == {False}


def lora_state(layer: Any) -> tuple[bool, bool, list[Any]]:
    """Return whether a LoRA layer is merged, whether it is disabled, and each active adapter's name, A, B, dropout."""
    parts, active = layer._modules, layer._active_adapter
    a, b, dropouts = parts["lora_A"]._modules, parts["lora_B"]._modules, parts["lora_dropout"]._modules
    names = [active] if isinstance(active, str) else active
    return bool(layer.merged_adapters), layer._disable_adapters, [(x, a[x], b[x], dropouts[x]) for x in names if x in a]


@run_while_tracing
def called_by_cpt() -> bool:
    """Whether PEFT's context-aware prompt tuning is calling. It leaves no mark on the model that it wraps."""
    return any(frame.f_code.co_name == "_cpt_forward" for frame in callers())
