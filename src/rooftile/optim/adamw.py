"""The fused AdamW optimiser."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from rooftile.ops.adamw.op import Batcher, TensorBatch
from rooftile.ops.adamw.operands import GradientScaling, ParameterTensors, StepSettings
from rooftile.optim import state as states
from rooftile.optim.state import StateForm
from rooftile.runtime import checks
from rooftile.runtime.devices import is_capturing

Rounding = Literal["compensated", "stochastic", "nearest"]
_OPTIONS = "max_grad_norm", "rounding", "moment_bits"


class _Sharding(NamedTuple):
    mesh: Any
    placements: Any


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW in a few launches for any number of tensors, in fp32 arithmetic, with no wait for the device.

    Args:
        max_grad_norm: The step uses the gradients as if they had been clipped to this norm, and leaves `.grad` as it
            is. `grad_norm` then holds their norm before clipping, on the device.
        rounding: How a 16-bit weight takes an update that is below its precision. "compensated" keeps 8 more bits of
            it. "stochastic" rounds at random, alike on every rank. "nearest" loses the update, as PyTorch does.
        moment_bits: With 8, the moments are quantised in groups of 32. With None they have the weights' dtype.
        fused: This has no effect on the step. It is stored for a `torch.optim.AdamW` that loads the state.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        rounding: Rounding = "compensated",
        moment_bits: int | None = None,
        fused: bool | None = None,
    ) -> None:
        checks.one_of("rounding", rounding, ["compensated", "stochastic", "nearest"])
        checks.one_of("moment_bits", moment_bits, [None, 8])
        if max_grad_norm is not None and max_grad_norm != torch.inf:
            checks.number("max_grad_norm", max_grad_norm, 0, above=True)
        self.max_grad_norm, self.rounding, self.moment_bits = max_grad_norm, rounding, moment_bits
        super().__init__(params, lr, betas, eps, weight_decay, fused=fused)
        self._begin()

    def _begin(self) -> None:
        #: The norm of the latest step's gradients, if they were clipped.
        self.grad_norm: Tensor | None = None
        # With this flag, GradScaler passes its scale and its overflow flag as tensors, and does not sync to read them.
        self._batcher, self._step_supports_amp_scaling = Batcher(), True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _OPTIONS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_batcher" not in vars(self):
            self._begin()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(param_group)
        # `ZeroRedundancyOptimizer` repeats its keywords in each group, so equal values are allowed. `max_grad_norm` is
        # not, because each rank would clip its shard by that shard's norm.
        usual = {"max_grad_norm": None, "rounding": self.rounding, "moment_bits": self.moment_bits}
        if own := [name for name, x in usual.items() if param_group.get(name, x) != x]:
            raise ValueError(f"{own[0]} is the whole optimiser's, and a group cannot have its own")
        super().add_param_group(param_group)
        if unsuited := [x.dtype for x in self.param_groups[-1]["params"] if x.requires_grad and x.is_complex()]:
            self.param_groups.pop()
            raise TypeError(f"params must be real, got one of {unsuited[0]}")

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            trained, batches = self._gather()
            scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            factor = None if scale is None else scale.reciprocal().reshape(())
            if self.max_grad_norm is not None:
                norm = _norm(batches)
                self.grad_norm = norm if factor is None else norm * factor.to(norm.device)
                clipping = (self.max_grad_norm / (self.grad_norm + 1e-6)).clamp(max=1)
                factor = clipping if factor is None else clipping * factor.to(norm.device)
            scaling = GradientScaling(factor, skip if isinstance(skip, Tensor) else None)
            for _, batch in batches:
                batch.update(scaling)
        # Autograd does not see the kernels' writes, and would otherwise accept a weight that has changed since forward.
        torch.autograd.graph.increment_version(trained)
        return loss

    def _gather(self) -> tuple[list[Tensor], list[tuple[_Sharding | None, TensorBatch]]]:
        """Return the parameters that have gradients, and their batches."""
        alike: dict[Hashable, list[ParameterTensors]] = defaultdict(list)
        trained, number = [], -1
        for group in self.param_groups:
            settings = self._settings(group)
            for parameter in group["params"]:
                number += 1
                if (grad := parameter.grad) is None:
                    continue
                if grad.layout != torch.strided:
                    raise TypeError("AdamW does not take sparse gradients: use torch.optim.SparseAdam for those")
                state = self.state[parameter] or self._initialized(parameter)
                sharding = _Sharding(parameter.device_mesh, parameter.placements) if checks.is_dtensor(grad) else None
                operands = states.operands_of(parameter, grad, state, number)
                alike[settings, sharding, parameter.device, parameter.dtype].append(operands)
                trained.append(parameter)
        self._batcher.begin_step()
        return trained, [(key[1], self._batcher.batch(x, key[0])) for key, x in alike.items()]  # type: ignore[index]

    def _settings(self, group: dict[str, Any]) -> StepSettings:
        _check_group(group)
        lr = group["lr"] if isinstance(group["lr"], Tensor) and not group["lr"].is_cpu else float(group["lr"])
        numbers = *group["betas"], group["eps"], group["weight_decay"]
        return StepSettings._make([lr, *map(float, numbers), self.rounding != "nearest"])

    def _initialized(self, parameter: Tensor) -> states.State:
        if is_capturing(parameter.device):
            raise RuntimeError("take one step outside any graph before you capture the optimiser's step")
        state: states.State = self.state[parameter]
        state.update(states.initial(parameter, self._form.of(parameter)))
        return state

    @property
    def _form(self) -> StateForm:
        return StateForm(self.rounding == "compensated", self.moment_bits == 8)

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state from this optimiser, under any options, or from `torch.optim.AdamW`.

        If the state does not fit the parameters, raise and change nothing.
        """
        loaded: dict[Tensor, states.State] = {}

        def take_out(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            pairs = list(self._stored_states(given))
            for name, parameter, stored in pairs:
                states.check(stored, parameter, f"parameter {name}")
            with torch.no_grad():
                loaded.update({x: states.converted(stored, x, self._form.of(x)) for _, x, stored in pairs})
            return given | {"state": {}}

        # The state bypasses PyTorch's loading, which would cast each tensor to its parameter's dtype. The user's own
        # hooks still see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _stored_states(self, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor, dict[str, Any]]]:
        if not state_dict.keys() >= {"state", "param_groups"}:
            raise ValueError("an optimiser's state dict must have state and param_groups")
        stored, own = ([len(x["params"]) for x in groups] for groups in (state_dict["param_groups"], self.param_groups))
        if stored != own:
            raise ValueError(f"the state is for groups of {stored} parameters, and this optimiser has {own}")
        for theirs, ours in zip(state_dict["param_groups"], self.param_groups, strict=True):
            if missing := sorted({"lr", "betas", "eps", "weight_decay"} - theirs.keys()):
                raise ValueError(f"the state is not an AdamW's: its groups have no {missing[0]}")
            _check_group(theirs)
            for name, parameter in zip(theirs["params"], ours["params"], strict=True):
                if state := state_dict["state"].get(name):
                    yield name, parameter, state


def _check_group(group: dict[str, Any]) -> None:
    if asked := [name for name in ("amsgrad", "maximize", "differentiable") if group.get(name)]:
        raise ValueError(f"{asked[0]} is not supported: use torch.optim.AdamW")
    if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("the weight decay must be decoupled, and this group is Adam's")


def _norm(batches: list[tuple[_Sharding | None, TensorBatch]]) -> Tensor:
    """Return the norm of all gradients.

    A sharded gradient's squares are summed over the ranks, and a replicated gradient counts once.
    """
    parts: dict[_Sharding | None, list[Tensor]] = defaultdict(list)
    for sharding, batch in batches:
        parts[sharding] += batch.sums_of_squares()
    sums = [
        _total(found) if sharding is None else _over_ranks(_total(found), sharding) for sharding, found in parts.items()
    ]
    return _total(sums).sqrt() if sums else torch.zeros(())


def _total(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack([x.to(parts[0].device) for x in parts]).sum()


def _over_ranks(total: Tensor, sharding: _Sharding) -> Tensor:
    for dim, placement in enumerate(sharding.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(total, group=sharding.mesh.get_group(dim))
    return total
