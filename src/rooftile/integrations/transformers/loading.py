"""`load_quantized_experts`, and the checks of its arguments."""

import copy
import os
from typing import Any

_FILE_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder"
_HUB_OPTIONS = *_FILE_OPTIONS, "proxies", "token", "trust_remote_code"
_SHARDING_OPTIONS = "tp_plan", "tp_size", "device_mesh", "distributed_config"


def load_quantized_experts(
    name: str | os.PathLike[str], *, auto_class: Any = None, quantization_config: Any = None, **options: Any
) -> Any:
    """Load a mixture-of-experts model for LoRA, with its experts frozen in 4 bits.

    Experts that the checkpoint stores in MXFP4 stay as they are. Others become NF4, one weight at a time.

    Args:
        auto_class: The class whose `from_pretrained` is called. The default is `AutoModelForCausalLM`.
        quantization_config: A 4-bit `BitsAndBytesConfig` for the linear layers, which otherwise stay plain.
        options: Keywords for `from_pretrained`. Without a `device_map`, the model goes to the current GPU, if any.
    """
    # These are imported late, since rooftile does not need transformers.
    import transformers

    from rooftile.integrations.transformers.quantizer import ExpertsConfig

    linears = quantization_config
    if linears is not None and not isinstance(linears, transformers.BitsAndBytesConfig):
        raise TypeError(f"quantization_config must be a BitsAndBytesConfig or None, got {type(linears).__name__}")
    if linears is not None and not linears.load_in_4bit:
        raise ValueError("quantization_config must have load_in_4bit=True")
    if sharding := [key for key in _SHARDING_OPTIONS if options.get(key) is not None]:
        raise ValueError(f"quantised experts cannot be sharded, so {sharding[0]} must be None")
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None)) or name
    if isinstance(config, str | os.PathLike):
        config = transformers.AutoConfig.from_pretrained(config, **hub)
    elif not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"name and config must name a checkpoint or a config, got {type(config).__name__}")
    # If `from_pretrained` is given a config, it leaves the config's settings to the caller.
    for key in [key for key in options if key not in ("dtype", "torch_dtype") and hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    wanted = ExpertsConfig(_take_format(config), linears)
    auto_class = auto_class or transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(name, config=config, quantization_config=wanted, **options)


def _take_format(config: Any) -> str:
    """Return the experts' format, and remove the checkpoint's `quantization_config` from the config.

    If that stayed, transformers would use it to choose the quantiser.
    """
    found = (vars(x).pop("quantization_config", None) for x in (config, config.get_text_config(decoder=True)))
    if not (stored := [dict(x) for x in found if x is not None]):
        return "nf4"
    if (method := stored[0].get("quant_method")) != "mxfp4":
        method = getattr(method, "value", method)
        raise ValueError(f"the checkpoint is quantised with {method}, and only plain and MXFP4 ones can be loaded")
    return "mxfp4"
