"""The quantiser with which `from_pretrained` converts each stacked expert weight to 4 bits as soon as it is read.

transformers' bitsandbytes quantiser skips those weights, and its MXFP4 quantiser does not support training.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import AutoHfQuantizer, HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rooftile.integrations import bitsandbytes
from rooftile.integrations.compat import _transformers
from rooftile.integrations.transformers import experts
from rooftile.ops.moe import mxfp4
from rooftile.ops.moe.packed import REMEDY, PackedStack

_METHOD = "rooftile_experts"
_GROUPS = {"nf4": bitsandbytes.NF4_GROUP, "mxfp4": mxfp4.GROUP}


class ExpertsConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, experts: str, linears: Any) -> None:
        """`experts` is "nf4" or "mxfp4", and `linears` is a `BitsAndBytesConfig` or None."""
        self.quant_method, self.experts, self.linears = _METHOD, experts, linears

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"linears": self.linears and self.linears.to_dict()}


@register_quantizer(_METHOD)
class ExpertsQuantizer(HfQuantizer):  # type: ignore[misc]
    """Quantises the experts. If the linear layers are quantised too, transformers' bitsandbytes quantiser does that."""

    is_trainable = True

    def __init__(self, config: ExpertsConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.format = config.experts
        self.linears = config.linears and AutoHfQuantizer.from_config(config.linears, pre_quantized=False)
        #: The shape of each stacked expert weight, by its parameter's name.
        self.stacks: dict[str, tuple[int, ...]] = {}

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        if self.format == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
            raise ImportError("experts in NF4 need bitsandbytes: pip install bitsandbytes")
        if self.format == "nf4" or self.linears:
            bitsandbytes.require_default_stream()
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("a model with quantised experts cannot be offloaded, and its device_map would do that")
        if self.linears:
            self.linears.validate_environment(*args, device_map=device_map, **options)

    def update_device_map(self, device_map: Any) -> Any:
        if device_map is None and torch.accelerator.is_available():
            return {"": torch.accelerator.current_device_index()}
        return device_map

    def preprocess_model(self, model: Any, **options: Any) -> None:
        super().preprocess_model(model, **options)
        for prefix, module in model.named_modules():
            for name in experts.stack_names(module) if experts.uses_interface(module) else ():
                shape = self.stacks[f"{prefix}.{name}"] = tuple(getattr(module, name).shape)
                if shape[1] * shape[2] % _GROUPS[self.format]:
                    size = f"a multiple of {_GROUPS[self.format]} elements, and {prefix}.{name} is {shape}"
                    raise ValueError(f"in {self.format.upper()}, an expert's matrix must have {size}")
        if not self.stacks:
            raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface")
        if self.linears:
            self.linears.preprocess_model(model, **options)

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        if name in self.stacks:
            return self.format == "nf4"
        return bool(self.linears and self.linears.param_needs_quantization(model, name, **options))

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        if name in self.stacks:
            return 0.5 + 1 / _GROUPS[self.format]
        return float(self.linears.param_element_size(model, name, parameter) if self.linears else parameter.itemsize)

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def get_weight_conversions(self) -> list[Any]:
        names = ["gate_up_proj", "down_proj"] if self.format == "mxfp4" else []
        return [WeightConverter([f"{x}_blocks", f"{x}_scales"], x, [_KeepMxfp4()]) for x in names]

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        for name, shape in self.stacks.items():
            if not isinstance(found := model.get_parameter(name), PackedStack) or found.shape != shape:
                raise ValueError(f"the checkpoint has no weights of shape {shape} for {name}")
        if self.linears:
            self.linears.postprocess_model(model, **options)
        return super().postprocess_model(model, **options)

    def is_serializable(self) -> bool:
        """Return True, so that the model can save its own adapters. `get_state_dict_and_metadata` refuses all else."""
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        if not _transformers.saves_only_adapters(model):
            raise ValueError(f"a model with quantised experts cannot be saved whole. {REMEDY}")
        return None, {}

    def dequantize(self, model: Module, dtype: torch.dtype | None = None) -> Module:
        for module in model.modules():
            for name, x in list(module.named_parameters(recurse=False)):
                if isinstance(x, PackedStack):
                    setattr(module, name, Parameter(x.to(dtype).dequantize().contiguous(), requires_grad=False))
        if self.linears:
            self.linears.dequantize(model, dtype)
        self.remove_quantization_config(model)
        _transformers.forget_conversions(model)
        return model


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: ExpertsQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        results = {}
        for name, value in tensors.items():
            if name in self.quantizer.stacks:
                stack = bitsandbytes.in_nf4(value[0] if isinstance(value, list) else value)
                results[name] = Parameter(stack, requires_grad=False)
            else:
                results |= self.quantizer.linears.get_quantize_ops().convert({name: value}, **context)
        return results


class _KeepMxfp4(ConversionOps):  # type: ignore[misc]
    def convert(self, tensors: dict[str, Any], *, full_layer_name: str, **context: Any) -> dict[str, Any]:
        stack = full_layer_name.rpartition(".")[2]
        (blocks,), (scales,) = tensors[f"{stack}_blocks"], tensors[f"{stack}_scales"]
        if scales.dim() != 3 or blocks.shape != (*scales.shape, mxfp4.GROUP // 2):
            raise ValueError(f"MXFP4 blocks of shape {tuple(blocks.shape)} do not fit scales of {tuple(scales.shape)}")
        # The loader has cast the bytes to the parameter's dtype, in which each is exact.
        packed = mxfp4.stack_of(blocks.to(torch.uint8), scales.to(torch.uint8), blocks.dtype)
        return {full_layer_name: Parameter(packed, requires_grad=False)}
