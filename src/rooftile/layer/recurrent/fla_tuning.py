"""Tuned settings for flash-linear-attention's delta rule on Hopper, which spare the first step minutes of autotuning.

They were timed on an H200, with 16-bit heads of 128 channels. Other calls are autotuned as usual. So is a kernel whose
own list of candidates lacks our setting, because the library leaves out candidates that it knows to be wrong.
"""

import sys
from functools import cache, partial
from importlib import import_module
from typing import Any

from torch import Tensor

_CHANNELS = 128
_RULE = "chunk_gated_delta_rule"
SETTINGS = {
    "l2norm_fwd_kernel": {"BT": 8, "num_warps": 4},
    "l2norm_bwd_kernel": {"BT": 16, "num_warps": 8},
    "chunk_local_cumsum_scalar_kernel": {"num_warps": 1},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64, "num_warps": 4},
    "chunk_bwd_kernel_dv_local": {"num_warps": 4, "num_stages": 3},
    f"{_RULE}_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_warps": 1, "num_stages": 2},
    f"{_RULE}_fwd_kernel_inter_solve": {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 3},
    f"{_RULE}_fwd_kernel_wy": {"num_warps": 4, "num_stages": 3},
    f"{_RULE}_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 3},
    f"{_RULE}_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    f"{_RULE}_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
}


@cache
def install() -> None:
    for name, tuner in autotuners():
        tuner.early_config_prune = partial(_narrowed, SETTINGS[name], tuner.early_config_prune)


def autotuners() -> set[tuple[str, Any]]:
    """Find the autotuner of each kernel that has a setting."""
    import_module("fla.ops.gated_delta_rule")
    found = set()
    for module in [x for name, x in list(sys.modules.items()) if name.startswith("fla.")]:
        for name in SETTINGS.keys() & vars(module).keys():
            kernel = vars(module)[name]
            while kernel is not None and not hasattr(kernel, "early_config_prune"):
                kernel = getattr(kernel, "fn", None)
            if kernel is not None:
                found.add((name, kernel))
    return found


def _narrowed(setting: dict[str, int], prune: Any, candidates: Any, named: dict[str, Any], **keywords: Any) -> Any:
    candidates, arguments = prune(candidates, named, **keywords) if prune else candidates, named | keywords
    channels = {arguments[name] for name in "KVD" if name in arguments}
    is_narrow = any(isinstance(x, Tensor) and x.itemsize == 2 for x in arguments.values())
    if channels and (channels != {_CHANNELS} or not is_narrow):
        return candidates
    return [x for x in candidates if setting.items() <= x.all_kwargs().items()][:1] or candidates
