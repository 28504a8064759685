"""Giving one module instance a new `forward`, which survives copying, pickling and other libraries' wrappers."""

import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _hub, _modules, _origins, _torch
from rooftile.integrations.transformers.report import Activity

P = TypeVar("P", bound="Patch")

_LINEAR = torch.nn.Linear
_LINEAR_FORWARD = _LINEAR.forward

_PLAIN = torch.nn.Parameter, torch.Tensor

#: Whether the call in progress generates tokens, once that is known.
GENERATING: ContextVar[bool | None] = ContextVar("generating", default=None)


def in_use(module: Module) -> bool:
    """Whether patches should run. They do not during generation, nor under a tracer that cannot follow our kernels."""
    if torch.compiler.is_compiling():
        return module.training
    return not GENERATING.get() and (module.training or not _torch.is_traced())


class Owner:
    """A weak reference through which a module's attributes refer to the module, so that `del` frees it at once.

    When the module is copied, the reference's copy refers to the module's copy.
    """

    def __init__(self, module: Module) -> None:
        self._reference = weakref.ref(module)

    def get(self) -> Any:
        if (module := self._reference()) is None:
            raise ReferenceError("this patched module has been freed: keep a reference to it, and not to its forward")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, (self.get(),)


class Patch:
    """A module's new forward, with what the probe found out. This base class only passes calls on.

    A patch is copied and pickled with its module, so it should refer to no other part of the model.
    """

    #: What the report says that the module runs.
    note = ""
    #: Whether the patch may have nothing to do for this model. The report then lists it only once it has run.
    dormant = False
    #: The report's reason for skipping a part that needs this kind of patch, on a module that has none.
    missing = "its attention is not patched"
    #: The forward that something else had given the instance before us.
    previous: Callable[..., Any] | None = None

    def __init__(self) -> None:
        self.activity = Activity()
        #: The activity of each further part that this patch carries out, by the part's name. A part that is off has no
        #: entry.
        self.features: dict[str, Activity] = {}

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(module)(*args, **kwargs)

    def original(self, module: Any) -> Callable[..., Any]:
        """Return the forward that the module would run without this patch."""
        if self.previous is None:
            return partial(type(module).forward, module)
        # The module may be an alias under another config, which the next patch must get too.
        return partial(self.previous.__func__, module) if _is_ours(self.previous) else self.previous  # type: ignore[attr-defined]

    def obstacle(self, module: Any) -> str | None:
        """Say why our op would not equal the module's own code at present, or return None."""
        return None

    def applies(self, module: Any) -> bool:
        """Whether this call should run our op. It is asked on each call, since a model can change at any time."""
        if not in_use(module):
            return False
        obstacle = self.obstacle(module)
        if obstacle is not None:
            self.activity.fell_back(obstacle)
        return obstacle is None

    def __getstate__(self) -> dict[str, Any]:
        return _picklable(vars(self))

    def undo(self, module: Any) -> None:
        """Revert whatever was installed beside the forward."""


def install(module: Module, patch: Patch) -> None:
    patches = vars(module).setdefault("_rooftile_patches", [])
    patch.previous = foreign_forward(module)
    patches.append(patch)
    # Trainer and `generate` read the signature. Its annotations are dropped, because they might not pickle.
    parameters = {"self": inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)}
    parameters |= inspect.signature(module.forward).parameters
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])
    vars(module)[_modules.forward_slot(module)] = _method(module, len(patches) - 1, signature)
    vars(module)["__getstate__"] = partial(_state, Owner(module))
    vars(module)[_modules.REPLICATE] = partial(_unpatched_replica, Owner(module))


def uninstall(module: Module) -> None:
    patches = vars(module).get("_rooftile_patches", [])
    for patch in reversed(patches):
        patch.undo(module)
    slot = _modules.forward_slot(module)
    while patches and outermost(module) is patches[-1]:
        vars(module)[slot] = patches.pop().previous
    if vars(module).get(slot) is None:
        vars(module).pop(slot, None)
        patches.clear()
        if slot != "forward":
            vars(module)[slot] = MethodType(type(module).forward, module)
    # Something has wrapped the patches that are left, and will go on calling them. They pass its calls on.
    for index, patch in enumerate(patches):
        patches[index] = Patch()
        patches[index].previous = patch.previous
    if not patches:
        vars(module).pop("_rooftile_patches", None)
        vars(module).pop(_modules.REPLICATE, None)
        if getattr(vars(module).get("__getstate__"), "func", None) is _state:
            del vars(module)["__getstate__"]


def patch_behind(module: Any, forward: Any) -> Patch | None:
    """Return the patch that `forward` runs, if `install` gave that forward to this module."""
    if not _is_ours(forward):
        return None
    patch: Patch = module._rooftile_patches[forward.__func__.index]
    return patch


def outermost(module: Module) -> Patch | None:
    """Return the patch that a call of the module reaches first, or None if the instance's forward is not ours."""
    return patch_behind(module, instance_forward(module))


def instance_forward(module: Module) -> Any:
    return module.__dict__.get(_modules.forward_slot(module))


def find(module: Any, kind: type[P]) -> P | None:
    """Return the module's patch of this kind, even if other code has wrapped it since."""
    for patch in getattr(module, "_rooftile_patches", ()):
        if isinstance(patch, kind):
            return patch
    return None


def any_patch(model: Module) -> Patch | None:
    """Return the first patch in the model that does more than pass calls on."""
    patches = (patch for module in model.modules() for patch in vars(module).get("_rooftile_patches", ()))
    return next((patch for patch in patches if type(patch) is not Patch), None)


def beneath_patches(module: Module) -> Any:
    """Return any forward that other code has given the instance, whether under or over our patches."""
    forward = instance_forward(module)
    if not _is_ours(forward):
        return foreign_forward(module)
    while forward is not None and (patch := patch_behind(module, forward)):
        forward = patch.previous
    return forward


def all_given_to(module: Module) -> list[Any]:
    """List the forwards that the instance has been given, whatever has wrapped them since."""
    state = vars(module)
    wrapped = [patch.previous for patch in state.get("_rooftile_patches", ())]
    return [x for x in (state.get("forward"), state.get(_modules.UNWRAPPED_FORWARD), *wrapped) if x is not None]


def foreign_forward(module: Module) -> Any:
    """Return the instance's forward, or None if that is its class's forward or the Hub kernel that replaces it."""
    forward = instance_forward(module)
    if forward is None or _hub.is_hub_forward(module, forward):
        return None
    return None if isinstance(forward, MethodType) and forward.__func__ is type(module).forward else forward


def runs_own_forward(*modules: Module) -> bool:
    """Whether all these modules run with no hooks, and with no forward but their class's and our patches."""
    for module in modules:
        forward = module.__dict__.get("forward")
        if forward is not None:
            patch = patch_behind(module, forward)
            if (patch is None or patch.previous is not None) and beneath_patches(module) is not None:
                return False
    return not (_hooks.any_has_own_hooks(*modules) or _hooks.has_global_hooks())


def plain_parameters(module: Any) -> dict[str, Any] | None:
    """Return the weight and bias of an unmodified `nn.Linear`, or None for any other module.

    This does not check for hooks or for a forward on the instance.
    """
    if type(module) is not _LINEAR or _LINEAR.forward is not _LINEAR_FORWARD:
        return None
    found = _modules.parameters(module)
    # FSDP1 keeps views of its flat parameter as plain attributes.
    found = found if "weight" in found else {"weight": module.__dict__.get("weight"), "bias": module.bias}
    is_usual = F.linear is _torch.LINEAR or _origins.is_zero3s_linear(F.linear)
    return found if is_usual and is_whole(found.get("weight")) else None


def is_whole(weight: Any) -> bool:
    """Whether a weight is a plain tensor, and so neither sharded nor quantised."""
    return type(weight) in _PLAIN


def _method(module: Any, index: int, signature: inspect.Signature) -> MethodType:
    """Return a bound method that runs the module's patch number `index`.

    Its function finds the patch on the module. So a wrapper around the function, such as accelerate's, serves each copy
    of a model with that copy's own weights.
    """

    def rooftile_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = module.get() if isinstance(module, Owner) else module
        return module._rooftile_patches[index].forward(module, *args, **kwargs)

    rooftile_forward.__code__ = _code_for(module.__class__, rooftile_forward.__code__)
    rooftile_forward.__name__ = "forward"
    vars(rooftile_forward).update(index=index, __signature__=signature)
    # With `use_kernels`, transformers would replace the forward at each change between training and evaluation.
    _hub.exempt_from_hub(type(module), _is_patched)
    return MethodType(rooftile_forward, Owner(module))


@cache
def _code_for(kind: type, code: CodeType) -> CodeType:
    """Return a copy of the code for this class, since `torch.compile` recompiles one code object only a few times."""
    return code.replace()


def _is_ours(forward: Any) -> bool:
    # A wrapper may copy our function's name and attributes, but never its code.
    function = forward.__func__ if isinstance(forward, MethodType) else None
    return isinstance(function, FunctionType) and function.__code__.co_name == "rooftile_forward"


def _unpatched_replica(owner: Owner) -> Module:
    """Return an unpatched replica for `DataParallel`.

    A replica copies the module's attributes, so our forward would run on the original's weights.
    """
    module = owner.get()
    replica: Module = getattr(type(module), _modules.REPLICATE)(module)
    patches = vars(replica)["_rooftile_patches"] = list(vars(module).get("_rooftile_patches", ()))
    for patch in patches:
        if patch.note and not patch.dormant:
            patch.activity.fell_back("DataParallel runs replicas of the model: start one process a GPU with torchrun")
    uninstall(replica)
    return replica


def _state(owner: Owner) -> dict[str, Any]:
    module = owner.get()
    return _picklable(module.__class__.__getstate__(module))


def _picklable(state: dict[str, Any]) -> dict[str, Any]:
    """Make our forwards picklable. A bound method is pickled by name, and would load as the class's forward."""
    return {name: _PickledMethod(x) if _is_ours(x) else x for name, x in state.items()}


class _PickledMethod(partial[Any]):
    """Our forward in a form that can be pickled.

    It is callable too, because `copy.copy` puts it in the copy as it is.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        method: Any = self.func
        module = method.__self__.get() if isinstance(method.__self__, Owner) else method.__self__
        return _method, (module, method.__func__.index, method.__func__.__signature__)


def _is_patched(module: Module) -> bool:
    return "_rooftile_patches" in vars(module)
