"""The insides of PyTorch's modules, and what FSDP, DDP, DeepSpeed and accelerate leave in them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module

HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
#: The method through which `DataParallel` makes a module's replica for each device.
REPLICATE = "_replicate_for_data_parallel"
#: The method through which DDP calls its model, between the collectives of its own forward.
DDP_FORWARD = "_run_ddp_forward"
#: Where `Accelerator.prepare` keeps the forward that it has wrapped for mixed precision.
UNWRAPPED_FORWARD = "_original_forward"
#: An attribute of each parameter that ZeRO-3 has partitioned, and of each module that it has hooked.
ZERO3_MARK = "ds_id"


def children(module: Module) -> dict[str, Any]:
    """Return the module's own dict of children. Reading it is much faster than `getattr`."""
    return module._modules


def within(module: Module) -> list[Module]:
    """List the module and all its descendants. `modules()` takes several times as long, since it builds their names."""
    found = [module]
    for x in found:
        found += [child for child in x._modules.values() if child is not None] if x._modules else ()
    return found


def parameters(module: Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of parameters. Read it with `get` or `items`, since ZeRO-3 gathers at `[name]`."""
    return module._parameters  # type: ignore[return-value]


def weight_of(module: Any) -> Any:
    """Return the module's weight as it is. Under ZeRO-3, reading the attribute is a collective that gathers it."""
    found = module._parameters.get("weight")
    return module.weight if found is None else found


def buffers(module: Module) -> dict[str, Tensor | None]:
    return module._buffers


def unwrapped(module: Module) -> Module:
    """Return the module inside any wrappers from FSDP1, activation checkpointing or `torch.compile`."""
    for name in "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod":
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def is_compiled(module: Module) -> bool:
    """Whether `module.compile()` has been called, or the module is the result of `torch.compile`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_sharded(module: Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers the module's weights for each call."""
    return "_is_fsdp_managed_module" in module.__dict__ or ZERO3_MARK in module.__dict__


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return the parameter's full shape, even while ZeRO-3 has emptied it between its module's calls."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def flattened_shapes(model: Module) -> dict[Module, dict[str, tuple[int, ...]]]:
    """Return the original shapes of the parameters that FSDP1 has flattened, by module and by name."""
    found: dict[Module, dict[str, tuple[int, ...]]] = {}
    for unit in model.modules():
        flat = getattr(vars(unit).get("_handle"), "flat_param", None)
        for info, shape in zip(flat._param_infos, flat._shapes, strict=True) if flat is not None else ():
            found.setdefault(info.module, {})[info.param_name] = tuple(shape)
    return found


def forward_slot(module: Module) -> str:
    """Return the name of the attribute that holds the instance's forward.

    Under a `device_map` hook that only moves inputs, this is the forward inside the hook.
    """
    state = module.__dict__
    hook = state.get("_hf_hook")
    if hook is None or type(hook).__name__ != "AlignDevicesHook" or hook.offload:
        return "forward"
    wrapper = getattr(state.get("forward"), "func", None)
    return "_old_forward" if getattr(wrapper, "__name__", "") == "new_forward" else "forward"


def shallow_copy(module: Module) -> Module:
    """Return a copy with no hooks, whose children, parameters and buffers can be replaced without changing `module`."""
    # `copy.copy` fails on FSDP's classes.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _compiled_call_impl=None)
    vars(copy).update({name: dict(vars(module)[name].items()) for name in ("_modules", "_parameters", "_buffers")})
    vars(copy).update({name: OrderedDict() for name in HOOK_TABLES})
    return copy


def replacing_call(module: Module, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, calling the module runs `function` and no hook."""
    return replacing(module, _call_impl=function)


def call_with_hooks(module: Module, *args: Any) -> Any:
    """Call the module as usual, with its hooks, even within `replacing_call`."""
    return type(module)._call_impl(module, *args)


def replacing_forward(
    module: Module, forward: Callable[..., Any], keep_hook: Callable[[Any], bool]
) -> AbstractContextManager[None]:
    """Within the block, the module runs `forward`, and keeps only the forward hooks that `keep_hook` accepts."""
    hooks = OrderedDict((key, hook) for key, hook in module._forward_hooks.items() if keep_hook(hook))
    return replacing(module, forward=forward, _forward_hooks=hooks)


@contextmanager
def replacing(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
        for name in attributes.keys() - before.keys():
            del vars(owner)[name]
