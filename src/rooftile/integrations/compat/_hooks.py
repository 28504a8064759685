"""The hooks on PyTorch's modules, parameters and optimisers, and whose they are."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module

from rooftile.integrations.compat._modules import HOOK_TABLES, ZERO3_MARK, replacing
from rooftile.integrations.compat._origins import home, is_library_code

ALL_HOOK_TABLES = (
    *HOOK_TABLES,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
#: The prefixes of the Python modules that define the hooks with which ZeRO-3 gathers parameters.
ZERO3_HOOKS = "deepspeed.runtime.zero.", "deepspeed.utils.nvtx"
#: The prefix of the names of the functions that the hooks of PyTorch's `ColwiseParallel` call.
COLWISE_HOOK_PREFIX = "ColwiseParallel._prepare_"
_RECORDERS = "transformers.utils.output_capturing"
_HARMLESS_HOOKS = "torch.distributed.fsdp.", "deepspeed.runtime.engine", _RECORDERS, *ZERO3_HOOKS


def has_global_hooks() -> bool:
    """Whether `register_module_forward_hook` or one of its kin has put a hook on every module."""
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def without_global_hooks() -> AbstractContextManager[None]:
    return replacing(torch_module, **{f"_global{name}": OrderedDict() for name in HOOK_TABLES})


def has_backward_hooks(module: Module) -> bool:
    return bool(module._backward_pre_hooks or module._backward_hooks)


def has_hooks(module: Module, recorders: bool = True) -> bool:
    """Whether a call of the module runs any hook, its own or a process-wide one.

    If `recorders` is false, ignore the hooks with which transformers records outputs such as hidden states.
    """
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        only_records = not (recorders or module._forward_pre_hooks or has_backward_hooks(module))
        if not (only_records and all(home(x) == _RECORDERS for x in module._forward_hooks.values())):
            return not _has_idle_hooks(module) or has_global_hooks()
    return has_global_hooks()


def _has_idle_hooks(module: Module) -> bool:
    """Whether the module's only hooks are ZeRO-3's, and it has no parameters or children for them to gather."""
    if ZERO3_MARK not in module.__dict__ or module._parameters or module._modules or has_backward_hooks(module):
        return False
    return all(home(hook).startswith(ZERO3_HOOKS) for hook in forward_hooks(module))


def any_has_own_hooks(*modules: Module) -> bool:
    for module in modules:
        if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
            return True
    return False


def with_own_hooks(modules: list[Module]) -> list[Module]:
    return [
        x for x in modules if x._forward_pre_hooks or x._forward_hooks or x._backward_pre_hooks or x._backward_hooks
    ]


def forward_hooks(module: Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_foreign_hooks(module: Module, keywords_only: bool = False, outputs_only: bool = False) -> bool:
    """Whether the module has a hook other than those of FSDP, DeepSpeed and transformers' output recording.

    `keywords_only` counts only the hooks that get the call's keywords, and `outputs_only` only those that run after
    forward.
    """
    if not any_has_own_hooks(module):
        return False
    with_keywords = module._forward_pre_hooks_with_kwargs.keys() | module._forward_hooks_with_kwargs.keys()
    for table in ["_forward_hooks"] if outputs_only else HOOK_TABLES:
        for key, hook in vars(module)[table].items():
            if (key in with_keywords or not keywords_only) and not is_harmless(hook):
                return True
    return False


def is_harmless(hook: Any) -> bool:
    """Whether the hook only gathers sharded weights, runs DeepSpeed's timers, or records an output for transformers."""
    return home(hook).startswith(_HARMLESS_HOOKS)


def only_requires_grad(hook: Any) -> bool:
    """Whether this is the hook that `enable_input_require_grads` or PEFT puts on the embeddings."""
    return is_library_code(hook) and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def count_of_step_hooks(optimizer: Any) -> int:
    """Count the hooks that run before or after the optimiser's step, including the process-wide ones."""
    scope = sys.modules["torch.optim.optimizer"]
    everywhere = len(scope._global_optimizer_pre_hooks) + len(scope._global_optimizer_post_hooks)
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks) + everywhere
