"""One parameter's optimiser state: its formats, and converting a loaded state to the format in use.

The plain format is that of `torch.optim.AdamW`. Every other format has a `version` entry.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rooftile.ops.adamw import rounding
from rooftile.ops.adamw.operands import GROUP, ParameterTensors
from rooftile.runtime.checks import is_dtensor
from rooftile.runtime.tiling import ceil_div

VERSION = 1
_MOMENTS = "exp_avg", "exp_avg_sq"
# The 8-bit codes have keys of their own, or PyTorch's optimiser would load them as moments.
_CODES, _SCALES = ("exp_avg_codes", "exp_avg_sq_codes"), ("exp_avg_scales", "exp_avg_sq_scales")
_CODE_DTYPES = torch.int8, torch.uint8
_COMPENSATION = "compensation"

State = dict[str, Tensor]


class StateForm(NamedTuple):
    """The state format that an optimiser asks for. `of` drops the options that do not apply to a parameter."""

    compensated: bool
    quantized: bool

    def of(self, parameter: Tensor) -> "StateForm":
        return StateForm(self.compensated and parameter.itemsize == 2, self.quantized and _has_own_groups(parameter))


def _has_own_groups(parameter: Any) -> bool:
    """Whether the parameter's quantisation groups follow its shards, as they always do if it is not sharded.

    The scales must be sharded as the parameter is, or a checkpoint would keep those of one rank only.
    """
    if not is_dtensor(parameter):
        return True
    return _has_rows_of_groups(parameter) and all(x.is_replicate() or x.is_shard(0) for x in parameter.placements)


def _has_rows_of_groups(parameter: Tensor) -> bool:
    return parameter.dim() > 1 and parameter.shape[1:].numel() % GROUP == 0


def _scales_shape(parameter: Tensor) -> tuple[int, ...]:
    if _has_rows_of_groups(parameter):
        return len(parameter), parameter.shape[1:].numel() // GROUP
    return (ceil_div(parameter.numel(), GROUP),)


def local(x: Any) -> Any:
    return x.to_local() if type(x) is not Tensor and is_dtensor(x) else x


def initial(parameter: Tensor, form: StateForm) -> State:
    def zeros(dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)

    state = {"step": torch.zeros((), dtype=torch.float32, device=parameter.device)}
    if form.quantized:
        state |= {name: zeros(dtype) for name, dtype in zip(_CODES, _CODE_DTYPES, strict=True)}
        state |= {name: _scales_for(parameter) for name in _SCALES}
    else:
        state |= {name: zeros(parameter.dtype) for name in _MOMENTS}
    state |= {_COMPENSATION: zeros(torch.int8)} if form.compensated else {}
    return state | ({"version": torch.tensor(VERSION, device="cpu")} if any(form) else {})


def _scales_for(parameter: Any) -> Tensor:
    scales = torch.zeros(_scales_shape(local(parameter)), dtype=torch.float32, device=parameter.device)
    if not is_dtensor(parameter):
        return scales
    shape = _scales_shape(parameter)
    whole = {"shape": torch.Size(shape), "stride": (shape[1], 1)}
    sharded: Tensor = type(parameter).from_local(scales, parameter.device_mesh, parameter.placements, **whole)
    return sharded


def operands_of(parameter: Any, grad: Any, state: State, number: int) -> ParameterTensors:
    moments = _CODES if _CODES[0] in state else _MOMENTS
    if state["step"].device != parameter.device:
        # Code that builds a state by hand puts the step on the host, where PyTorch's own optimiser keeps it.
        state["step"] = state["step"].to(parameter.device, torch.float32)
    tensors = [parameter, grad, state["step"], state[moments[0]], state[moments[1]]]
    tensors += state.get(_SCALES[0]), state.get(_SCALES[1]), state.get(_COMPENSATION)
    if is_dtensor(parameter):
        tensors[1] = grad if grad.placements == parameter.placements else grad.redistribute(None, parameter.placements)
        tensors = [local(x) for x in tensors]
    return ParameterTensors._make([*tensors, number])


def check(stored: Mapping[str, Any], parameter: Tensor, name: str) -> None:
    """Raise unless the stored state is in a form that we know, and was made for a parameter like this one."""
    if int(stored.get("version", VERSION)) != VERSION:
        raise ValueError(f"the state of {name} has version {int(stored['version'])}, and this rooftile reads {VERSION}")
    shapes: dict[str, Any] = dict.fromkeys(_CODES if _CODES[0] in stored else _MOMENTS, parameter.shape)
    shapes |= dict.fromkeys(_SCALES if _CODES[0] in stored else (), _scales_shape(parameter))
    shapes |= {_COMPENSATION: parameter.shape} if _COMPENSATION in stored else {}
    expected = {"step", *shapes, *["version"] * (shapes.keys() != {*_MOMENTS})}
    if stored.keys() != expected:
        raise ValueError(
            f"the state of {name} must have {', '.join(sorted(expected))}, got {', '.join(sorted(stored))}"
        )
    if torch.as_tensor(stored["step"]).numel() != 1:
        raise ValueError(f"the step of {name} must be one number")
    for key, shape in shapes.items():
        if getattr(x := stored[key], "shape", None) != shape:
            raise ValueError(
                f"the {key} of {name} must have shape {tuple(shape)}, got {tuple(getattr(x, 'shape', ()))}"
            )
        if getattr(x, "placements", None) != getattr(parameter, "placements", None):
            raise ValueError(f"the {key} of {name} is not sharded as the parameter is: use set_optimizer_state_dict")
    if _CODES[0] in stored and not _has_own_groups(parameter):
        raise ValueError(f"the moments of {name} are in 8 bits, and their groups do not follow its shards")


def converted(stored: Mapping[str, Any], parameter: Tensor, form: StateForm) -> State:
    """Convert a checked state to this format and to the parameter's device. Tensors that match are not copied."""

    def placed(name: str, dtype: torch.dtype) -> Tensor:
        moved: Tensor = stored[name].to(parameter.device, dtype)
        return moved

    state = {"step": torch.as_tensor(stored["step"]).to(parameter.device, torch.float32, copy=True).reshape(())}
    for plain, codes, scales, dtype in zip(_MOMENTS, _CODES, _SCALES, _CODE_DTYPES, strict=True):
        if form.quantized and codes in stored:
            state |= {codes: placed(codes, dtype), scales: placed(scales, torch.float32)}
        elif form.quantized:
            state |= {codes: torch.zeros_like(parameter, dtype=dtype), scales: _scales_for(parameter)}
            found = rounding.encoded(local(placed(plain, torch.float32)).flatten(), dtype)
            _fill(state[codes], found[0]), _fill(state[scales], found[1])
        elif codes in stored:
            pair = local(placed(codes, dtype)).flatten(), local(placed(scales, torch.float32)).flatten()
            state[plain] = _fill(torch.zeros_like(parameter), rounding.decoded(*pair))
        else:
            state[plain] = placed(plain, parameter.dtype)
    if form.compensated:
        has_one = _COMPENSATION in stored
        state[_COMPENSATION] = (
            placed(_COMPENSATION, torch.int8) if has_one else torch.zeros_like(parameter, dtype=torch.int8)
        )
    return state | ({"version": torch.tensor(VERSION, device="cpu")} if any(form) else {})


def _fill(target: Tensor, flat: Tensor) -> Tensor:
    local(target).copy_(flat.view(local(target).shape))
    return target
