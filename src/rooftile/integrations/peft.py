"""Reading PEFT's layers. PEFT may change a layer at any time, so each call reads the layer's current state."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity

from rooftile.integrations import bitsandbytes
from rooftile.integrations.compat import _modules, _peft
from rooftile.integrations.transformers import forwards, fp8
from rooftile.ops import dispatch
from rooftile.ops.linear.projection import Projection
from rooftile.ops.lora.adapter import Adapter
from rooftile.runtime import library
from rooftile.runtime.checks import is_dtensor

_LORA = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}
_FOUR_BIT = "Linear4bit", "LinearNF4", "LinearFP4"
_WATCHED = "a hook or another forward watches a linear layer or its adapter"


def is_adapted(module: Any) -> bool:
    """Whether the module is an adapter layer from any of PEFT's methods."""
    return module is not None and type(module).__module__.startswith("peft.")


def projection_of(layer: Any) -> Projection | str:
    """Describe a linear layer and any adapter as a `Projection`, or return the reason why that cannot be done."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) in _LORA and kind.forward.__module__ == kind.__module__:
        return _lora(layer)
    if not forwards.runs_own_forward(layer):
        return _WATCHED
    if not is_adapted(layer):
        return _projection(layer)
    if kind.__name__ != "ModulesToSaveWrapper":
        return f"its adapters are of {kind.__module__}, and not plain LoRA"
    names, copies = layer.active_adapters, layer.modules_to_save
    copied = names and not layer.disable_adapters and all(name in copies for name in names)
    return projection_of(copies[names[0]] if copied else layer.original_module)


def projection_on(input: Any, layer: Any) -> Projection | str:
    return projections_on(input, [layer])[0]


def projections_on(input: Any, layers: list[Any]) -> list[Projection | str]:
    """Return each layer's `Projection` for an input like this one, or the reason why it must run its own code.

    If the dtypes or devices do not match, that code raises the usual error.
    """
    if type(input) is not Tensor or not input.is_floating_point():
        return ["its input is not a plain tensor"] * len(layers)
    dtype, device, declined, results = input.dtype, input.device, None, []
    for layer in layers:
        found = projection_of(layer)
        if not isinstance(found, str):
            weight, _, adapter, quantization, recipe, _, _ = found
            if quantization is None:
                suits = weight.dtype == dtype or library.autocast_dtype(weight) == library.autocast_dtype(input)
            else:
                suits = _base(layer).compute_dtype in (None, dtype) or torch.is_autocast_enabled(device.type)
            if adapter is not None and declined is None:
                declined = dispatch.is_declined("lora_linear", input)
            if not suits or weight.device != device:
                found = "its weight is multiplied in another dtype than its input's, or on another device"
            elif adapter is not None and declined:
                found = "our kernels do not run on this device"
            elif recipe is not None and (patch := fp8.active(_base(layer))):
                patch.activity.ran("fp8_linear")
        results.append(found)
    return results


def _base(layer: Any) -> Any:
    return _modules.children(layer).get("base_layer", layer)


def _lora(layer: Any) -> Projection | str:
    base, (merged, disabled, active) = _modules.children(layer)["base_layer"], _peft.lora_state(layer)
    if merged and disabled:
        return "PEFT is about to unmerge its adapters"
    if merged or disabled or not active:
        return _projection(base) if forwards.runs_own_forward(layer, base) else _WATCHED
    if len(active) > 1:
        return "several adapters are active"
    name, a, b, dropout = active[0]
    if name in layer.lora_variant:
        return "its adapter is a variant of LoRA, such as DoRA"
    if not forwards.runs_own_forward(layer, base, a, b, dropout):
        return _WATCHED
    a, b, scale = forwards.plain_parameters(a), forwards.plain_parameters(b), layer.scaling[name]
    plain = type(dropout) in (Identity, Dropout) and isinstance(scale, (int, float))
    if a is None or b is None or a["bias"] is not None or not plain:
        return "its adapter's own parts are sharded or replaced"
    share = dropout.p if type(dropout) is Dropout and dropout.training else 0.0
    found = _projection(base, Adapter(a["weight"], b["weight"], float(scale), share))
    if b["bias"] is None or isinstance(found, str):
        return found
    bias = b["bias"] * scale + (0 if found.bias is None else found.bias)
    return found._replace(bias=bias if found.quantization else bias.to(found.weight.dtype))


def _projection(layer: Any, adapter: Adapter | None = None) -> Projection | str:
    tensors = forwards.plain_parameters(layer)
    if tensors is not None:
        recipe = None if (patch := fp8.active(layer)) is None else patch.scaling_for(tensors["weight"])
        return Projection(tensors["weight"], tensors["bias"], adapter, None, recipe)
    kind = type(layer)
    if kind.__name__ in _FOUR_BIT and kind.forward.__module__ == "bitsandbytes.nn.modules":
        # A weight that FSDP has gathered has no `quant_state`, so bitsandbytes keeps a copy on the module.
        state = getattr(layer.weight, "quant_state", None) or layer.quant_state
        # Inference on a CPU may reorder the weight.
        if state is not None and not getattr(state, "packing_format_for_cpu", False) and not is_dtensor(layer.weight):
            return Projection(layer.weight.data, layer.bias, adapter, bitsandbytes.FourBits(state))
    return f"its {kind.__name__} is not a plain or a 4-bit Linear"


def wraps_parameter(module: Any) -> bool:
    """Whether the module is PEFT's wrapper for one of the `target_parameters`."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def factors_of(wrapper: Any) -> tuple[Tensor, Tensor, float] | str | None:
    """Return `(left, right, scale)` for a `ParamWrapper` that adds `scale * left @ right` to its parameter.

    Return None if it adds nothing, or a reason if we cannot tell.
    """
    if not wraps_parameter(wrapper) or not forwards.runs_own_forward(wrapper):
        return _WATCHED
    merged, disabled, active = _peft.lora_state(wrapper)
    if merged and disabled:
        return "PEFT is about to unmerge its adapters"
    if merged or disabled or not active:
        return None
    if len(active) > 1:
        return "several adapters are active"
    name, a, b, _ = active[0]
    if forwards.plain_parameters(a) is None or forwards.plain_parameters(b) is None:
        return "its adapter's own parts are sharded or replaced"
    if not hasattr(type(wrapper), "get_delta_factors"):
        return "adapters on experts need PEFT 0.21 or later"
    left, right, scale = wrapper.get_delta_factors(name)
    return left, right, scale
