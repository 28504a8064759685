"""Every private name of another library that the integrations use. When an upgrade renames one, mend it here."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType, FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])

# PyTorch

_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
ALL_HOOK_TABLES = (
    *_HOOK_TABLES,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
#: The prefixes of the Python modules that define the hooks with which ZeRO-3 gathers parameters.
ZERO3_HOOKS = "deepspeed.runtime.zero.", "deepspeed.utils.nvtx"
_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "bitsandbytes", "liger_kernel", "kernels", "rooftile"}
_CALLING_LIBRARIES = "torch.", "accelerate.", "peft.", "deepspeed.", "rooftile."
_RECORDERS = "transformers.utils.output_capturing"
_HARMLESS_HOOKS = "torch.distributed.fsdp.", _RECORDERS, *ZERO3_HOOKS


def has_global_hooks() -> bool:
    """Whether `register_module_forward_hook` or one of its kin has put a hook on every module."""
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def without_global_hooks() -> AbstractContextManager[None]:
    return replacing(torch_module, **{f"_global{name}": OrderedDict() for name in _HOOK_TABLES})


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
    """Whether the module has a hook other than those of FSDP, ZeRO-3 and transformers' output recording.

    `keywords_only` counts only the hooks that get the call's keywords, and `outputs_only` only those that run after
    forward.
    """
    if not any_has_own_hooks(module):
        return False
    with_keywords = module._forward_pre_hooks_with_kwargs.keys() | module._forward_hooks_with_kwargs.keys()
    for table in ["_forward_hooks"] if outputs_only else _HOOK_TABLES:
        for key, hook in vars(module)[table].items():
            if (key in with_keywords or not keywords_only) and not is_harmless(hook):
                return True
    return False


def is_harmless(hook: Any) -> bool:
    """Whether the hook only gathers sharded weights, or records an output for transformers."""
    return home(hook).startswith(_HARMLESS_HOOKS)


def home(function: Any) -> str:
    """Return the name of the Python module that defines the function."""
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def is_library_code(function: Any) -> bool:
    """Whether a function comes from a library that we know, and not from user code, which may do anything."""
    return _package_of(getattr(function, "func", function)) in _LIBRARIES


def is_trls(function: Any) -> bool:
    return _package_of(getattr(function, "func", function)) == "trl"


def is_pytorchs(function: Any) -> bool:
    """Whether something that is found in one of PyTorch's namespaces is what PyTorch put there."""
    return not callable(function) or _package_of(function) in ("torch", "builtins", "None")


def _package_of(function: Any) -> str:
    # A wrapper may copy another function's `__module__`, but not its globals.
    function = function.__func__ if isinstance(function, MethodType) else function
    scope = function.__globals__ if isinstance(function, FunctionType) else {"__name__": home(function)}
    return str(scope.get("__name__")).partition(".")[0]


def unwrapped(module: Module) -> Module:
    """Return the module inside any wrappers from FSDP1, activation checkpointing or `torch.compile`."""
    for name in "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod":
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def callers() -> Iterator[FrameType]:
    """Yield the frames of the running functions, from the nearest outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_compiled(module: Module) -> bool:
    """Whether `module.compile()` has been called, or the module is the result of `torch.compile`."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def children(module: Module) -> dict[str, Any]:
    """Return the module's own dict of children. Reading it is much faster than `getattr`."""
    return module._modules


def within(module: Module) -> list[Module]:
    """List the module and all its descendants. `modules()` takes several times as long, since it builds their names."""
    found = [module]
    for x in found:
        found += [child for child in x._modules.values() if child is not None] if x._modules else ()
    return found


def is_sharded(module: Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers the module's weights for each call."""
    return "_is_fsdp_managed_module" in module.__dict__ or ZERO3_MARK in module.__dict__


def parameters(module: Module) -> dict[str, Tensor | None]:
    return module._parameters  # type: ignore[return-value]


def buffers(module: Module) -> dict[str, Tensor | None]:
    return module._buffers


def shallow_copy(module: Module) -> Module:
    """Return a copy with no hooks, whose children, parameters and buffers can be replaced without changing `module`."""
    # `copy.copy` fails on FSDP's classes.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _compiled_call_impl=None)
    vars(copy).update({name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")})
    vars(copy).update({name: OrderedDict() for name in _HOOK_TABLES})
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


def run_while_tracing(function: Function) -> Function:
    """Act as `torch.compiler.assume_constant_result`, but without importing the compiler, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Function) -> Function:
    """Act as `torch.compiler.disable`, but import the compiler only at the function's first call."""
    return cast(Function, _disable_dynamo(function))


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def count_of_step_hooks(optimizer: Any) -> int:
    """Count the hooks that run before or after the optimiser's step, including the process-wide ones."""
    scope = sys.modules["torch.optim.optimizer"]
    everywhere = len(scope._global_optimizer_pre_hooks) + len(scope._global_optimizer_post_hooks)
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks) + everywhere


def set_handles_loss_scaling(optimizer: Any, handles: bool) -> None:
    """Tell GradScaler whether the optimiser handles loss scaling.

    If it does not, GradScaler unscales the gradients itself, and skips the step after an overflow.
    """
    optimizer._step_supports_amp_scaling = handles


def is_traced() -> bool:
    """Whether `torch.jit` or a transform such as `vmap` is at work. Neither can follow our kernels."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_faking() -> bool:
    """Whether new tensors have no values, as under `FakeTensorMode`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def flattened_shapes(model: Module) -> dict[Module, dict[str, tuple[int, ...]]]:
    """Return the original shapes of the parameters that FSDP1 has flattened, by module and by name."""
    found: dict[Module, dict[str, tuple[int, ...]]] = {}
    for unit in model.modules():
        flat = getattr(vars(unit).get("_handle"), "flat_param", None)
        for info, shape in zip(flat._param_infos, flat._shapes, strict=True) if flat is not None else ():
            found.setdefault(info.module, {})[info.param_name] = tuple(shape)
    return found


#: `F.linear` as PyTorch defines it, whatever a program has put in its place.
LINEAR = torch._C._nn.linear
#: The method through which `DataParallel` makes a module's replica for each device.
REPLICATE = "_replicate_for_data_parallel"

#: The method through which DDP calls its model, between the collectives of its own forward.
DDP_FORWARD = "_run_ddp_forward"

#: The prefix of the names of the functions that the hooks of PyTorch's `ColwiseParallel` call.
COLWISE_HOOK_PREFIX = "ColwiseParallel._prepare_"

# transformers

#: The instance attribute that the `loss_function` property returns, if it is set.
LOSS_FUNCTION = "_loss_function"
#: Closure variables of the forward that transformers' tensor parallelism installs: the style, and the wrapped forward.
PARALLEL_STYLE, PARALLEL_INNER_FORWARD = "self", "original_forward"

#: The config's attribute that names its functions in the attention and mask interfaces.
IMPLEMENTATION = "_attn_implementation"
MASKS_MODULE = "transformers.masking_utils"
#: Closure variables of the mask functions in `MASKS_MODULE`.
MASK_PARTS, MASK_INNER = "mask_functions", "mask_function"
MASK_WINDOW, MASK_DOCUMENTS, MASK_BLOCKS = "sliding_window", "packed_sequence_mask", "block_sequence_ids"

#: The config's attribute that names its function in the experts interface, the method that those functions call for
#: the activation, and the interface's name in the closure of an experts module's forward.
EXPERTS_IMPLEMENTATION, APPLY_GATE, EXPERTS_INTERFACE = "_experts_implementation", "_apply_gate", "experts_interface"


def running_trainer() -> Any:
    """Return the innermost Trainer on the call stack, or None. Trainer does not pass itself to its callbacks."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    methods = (frame for frame in callers() if frame.f_code.co_varnames[:1] == ("self",))
    return next((x for frame in methods if isinstance(x := frame.f_locals.get("self"), kind)), None)


@run_while_tracing
def trainer_takes_only_the_loss() -> bool:
    """Whether the caller is Trainer's own `compute_loss`, and will discard all of the model's output but the loss."""
    frame = next((frame for frame in callers() if frame.f_code.co_name == "compute_loss"), None)
    is_trainers = frame is not None and frame.f_globals.get("__name__") == "transformers.trainer"
    return is_trainers and frame is not None and not frame.f_locals.get("return_outputs")


#: The methods through which a trainer fetches a step's batches, runs one of them, and prepares that one's inputs.
WRAPPED_METHODS = "get_batch_samples", "training_step", "_prepare_inputs"
CLIPPING_METHOD = "_clip_grad_norm"
#: The methods that clip the gradients, or that get their norm before the optimiser's step.
CLIPPING_METHODS = CLIPPING_METHOD, "_get_grad_norm", "_run_epoch", "_inner_training_loop"
#: The methods that decide what happens in a step, and those that compute its losses.
STEP_METHODS = *WRAPPED_METHODS, "_run_epoch", "_inner_training_loop"
LOSS_METHODS = "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"


def is_our_wrapper(method: Any) -> bool:
    """Whether the method is a wrapt wrapper that `rooftile compare` has put around a trainer's method."""
    return _package_of(getattr(method, "_self_wrapper", None)) == "rooftile"


def uses_first_fsdp(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled) and not getattr(trainer.accelerator, "is_fsdp2", False)


def only_requires_grad(hook: Any) -> bool:
    """Whether this is the hook that `enable_input_require_grads` or PEFT puts on the embeddings."""
    return is_library_code(hook) and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def passes_cache(kwargs: dict[str, Any]) -> bool:
    """Whether a model's call is given a cache, under any name that a release or an architecture has for it."""
    return any(kwargs.get(name) is not None for name in ("cache", "past_key_values", "cache_params"))


def kept_in_fp32(model: Module) -> list[str]:
    """List the substrings that mark, by name, the parameters that stay in fp32 when the model is loaded in bf16."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def is_layer(module: Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


#: A layer's attributes that say whether transformers checkpoints it, and with which function.
CHECKPOINTING = "gradient_checkpointing", "_gradient_checkpointing_func"


def is_plain_checkpoint(function: Any) -> bool:
    """Whether a layer's function for checkpointing is PyTorch's, with no policy, offloading or debugging."""
    settings = getattr(function, "keywords", {}).keys()
    return getattr(function, "func", function) is torch.utils.checkpoint.checkpoint and settings <= {"use_reentrant"}


def checkpoints_around_forward(function: Any) -> bool:
    """Whether what transformers checkpoints is the layer's whole call, as in 5.17, and not its class's forward."""
    return isinstance(getattr(function, "func", None), MethodType)


def without_warnings_of(forward: Any) -> AbstractContextManager[None]:
    """Within the block, silence a forward's `warning_once`, so that the user's own call still gets the warning."""
    logger = inspect.unwrap(forward).__globals__.get("logger")
    return nullcontext() if logger is None else replacing(logger, warning_once=lambda *args, **kwargs: None)


def called_by_generate() -> bool:
    methods = (frame for frame in callers() if frame.f_code.co_name == "generate")
    return any(frame.f_globals.get("__name__", "").startswith("transformers.") for frame in methods)


# kernels, through which transformers replaces layers with those of the Hugging Face Hub


def is_hub_forward(module: Module, forward: Any) -> bool:
    """Whether `forward` is the Hub's version of this module's formula."""
    repository = getattr(module, "_kernel_repo", None)
    if repository is None or not isinstance(forward, MethodType):
        return False
    return forward.__func__.__qualname__ == f"{repository.layer_name}.forward"


def exempt_from_hub(kind: Any, is_exempt: Callable[[Module], bool]) -> None:
    """Make `kernelize` skip some instances of a class. Its only switch is on the class, so that is where this goes."""
    previous = getattr(kind, "kernel_condition", None)
    if not hasattr(kind, "kernel_layer_name") or getattr(previous, "is_exempt", None) is is_exempt:
        return

    def condition(module: Module) -> bool:
        return not is_exempt(module) and (previous is None or previous(module))

    condition.is_exempt = is_exempt  # type: ignore[attr-defined]
    kind.kernel_condition = staticmethod(condition)


def is_hub_function(module: Module) -> bool:
    """Whether the module is the stateless wrapper of a function that a Hub kernel may replace."""
    return hasattr(type(module), "kernel_layer_name") and not (module._parameters or module._modules or module._buffers)


def with_plain_functions(forward: Any) -> Any:
    """Return a model's forward as it would be with no kernel package installed, so that it runs on a CPU."""
    forward = inspect.unwrap(forward)
    scope = dict(forward.__globals__)
    for name, x in forward.__globals__.items():
        if isinstance(x, Module) and is_hub_function(x):
            x = inspect.getclosurevars(type(x).forward).nonlocals[HUB_INNER_FUNCTION]
        if inspect.isfunction(x) and (plain := inspect.unwrap(x)).__globals__ is forward.__globals__:
            scope[name] = _in_scope(plain, scope)
    return _in_scope(forward, scope)


def _in_scope(function: Any, scope: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


#: A function that a Hub kernel may replace is wrapped in a module. This is the function's name in the closure of that
#: module's forward.
HUB_INNER_FUNCTION = "func"

# accelerate

#: Where `Accelerator.prepare` keeps the forward that it has wrapped for mixed precision.
UNWRAPPED_FORWARD = "_original_forward"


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


# DeepSpeed

#: An attribute of each parameter that ZeRO-3 has partitioned, and of each module that it has hooked.
ZERO3_MARK = "ds_id"


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return the parameter's full shape, even while ZeRO-3 has emptied it between its module's calls."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


# TRL

#: The autograd Functions through which the trainers run their heads.
TRL_HEAD = "trl.kernels", "ChunkedLogProbFunction"
TRL_DIVERGENCE = "trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"


def trl_head_call() -> tuple[Module, Any, Any] | None:
    """If TRL's head is running, return its model, its labels and its shifted labels.

    TRL wraps the model's forward, before or after we do, and calls the decoder itself. Only its frame has the labels.
    """
    for frame in callers():
        if frame.f_code.co_name == "_fused_forward" and frame.f_globals.get("__name__") == "trl.trainer.utils":
            given = frame.f_locals
            return (given["self"], given["labels"], given["shift_labels"]) if given["fused_lm_head"] else None
    return None


def called_for_rewards() -> bool:
    """Whether GRPO or RLOO is calling a reward model, of whose output it keeps only the scores."""
    frames = (x for x in callers() if not x.f_globals.get("__name__", "").startswith(_CALLING_LIBRARIES))
    frame = next(frames, None)
    return (
        frame is not None and frame.f_code.co_name == "_calculate_rewards" and frame.f_globals["__name__"][:4] == "trl."
    )


def compares_log_probabilities() -> bool:
    """Whether one of TRL's trainers is running that subtracts one pass's log-probabilities from another's."""
    return hasattr(running_trainer(), "beta")


def scores_a_token_in_several_batches() -> bool:
    """Whether a trainer is running that compares a token's log-probabilities from batches of different rows."""
    args: Any = getattr(running_trainer(), "args", None)
    if not hasattr(args, "steps_per_generation"):
        return bool(getattr(args, "precompute_ref_log_probs", False))
    # RLOO, which has no `loss_type`, always scores its samples beforehand. GRPO does if it uses them in several steps.
    outlive = args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
    return bool(args.beta or outlive or not hasattr(args, "loss_type"))


def learns_only_from_advantages(trainer: Any) -> bool:
    """Whether the loss of GRPO or RLOO has neither a KL term nor an entropy bonus."""
    return not (trainer.beta or getattr(trainer, "_entropy_bonus_enabled", False))


#: The method of GRPO and RLOO that calls `generate` or vLLM.
GENERATING_METHOD = "_generate_single_turn"


def generation_settings(model: Any, given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that `generate` would follow under this config, and transformers' defaults among them."""
    defaults = given._get_default_generation_params()
    layered = defaults, model.generation_config.to_dict(), given.to_dict()
    return {name: x for settings in layered for name, x in settings.items() if x is not None}, defaults


def generated_batches(trainer: Any) -> list[Any] | None:
    """Return the micro-batches that GRPO or RLOO will train on before it generates again, from the running one on."""
    if (buffered := getattr(trainer, "_buffered_inputs", None)) is None:
        return None
    return list((buffered * trainer.num_iterations)[trainer._step % (len(buffered) * trainer.num_iterations) :])


def counters(trainer: Any) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return what a TRL trainer has counted and collected for its log."""
    names = "_step", "_total_train_tokens", "_current_train_step_time"
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    return {name: x for name, x in vars(trainer).items() if name in names}, {k: list(v) for k, v in metrics.items()}


def set_counters(trainer: Any, counted: tuple[dict[str, Any], dict[str, list[Any]]]) -> None:
    vars(trainer).update(counted[0])
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    metrics.clear()
    metrics.update({name: list(values) for name, values in counted[1].items()})


def frozen_models(trainer: Any) -> dict[str, Module]:
    """Return the reference, teacher and reward models that a trainer runs beside the trained model."""
    found = {name: getattr(trainer, name, None) for name in ("ref_model", "teacher_model")}
    found |= {f"teacher_models[{key!r}]": x for key, x in getattr(trainer, "teacher_models", {}).items()}
    found |= {f"reward_funcs[{i}]": x for i, x in enumerate(getattr(trainer, "reward_funcs", ()))}
    # A model may be its own teacher.
    trained = set(trainer.model.modules())
    return {name: x for name, x in found.items() if isinstance(x, Module) and trained.isdisjoint(x.modules())}


# PEFT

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


# transformers' quantisers


def saves_only_adapters(model: Module) -> bool:
    """Whether `add_adapter` or `load_adapter` has run on the model, so that `save_pretrained` saves only adapters."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def forget_conversions(model: Module) -> None:
    """Have `save_pretrained` write the architecture's usual names, and not undo what a quantiser did while loading."""
    vars(model).pop("_weight_conversions", None)
