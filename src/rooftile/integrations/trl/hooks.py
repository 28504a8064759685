"""`patch_trl` and `unpatch_trl`. A function of TRL's is replaced only if ours gives its results on a small input."""

import inspect
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _modules, _trainer, _trl
from rooftile.integrations.transformers import forwards, fp8
from rooftile.integrations.transformers.head import ModelPatch
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.trl import distillation, logprobs
from rooftile.runtime.backends import use_backend
from rooftile.runtime.checks import is_dtensor

_ADVICE = "pip install 'trl>=1.20,<1.22', which is known to work"


def patch_trl() -> None:
    """Make TRL's trainers, in this whole process, take log-probabilities and divergences from our fused heads."""
    hooks = {}
    for place, ours in (_trl.TRL_HEAD, logprobs), (_trl.TRL_DIVERGENCE, distillation):
        function = _function(*place)
        if function is None and ours is logprobs:
            raise RuntimeError(f"patch_trl needs TRL with {'.'.join(place)}: {_ADVICE}")
        if function is not None and not isinstance(function.apply, _Hook):
            _require_agreement(function, ours)
            hooks[function] = _Hook(function, ours)
    # Trainers may have imported the classes already, so these stay, and only their `apply` changes.
    for function, hook in hooks.items():
        function.apply = hook


def unpatch_trl() -> None:
    for place in _trl.TRL_HEAD, _trl.TRL_DIVERGENCE:
        function = _function(*place)
        if function is not None and isinstance(function.apply, _Hook):
            del function.apply


class _Hook:
    def __init__(self, function: Any, ours: Any) -> None:
        self.original, self._ours = function.apply, ours
        self._signature = inspect.signature(function.forward)
        self._reported: set[str] = set()

    def __call__(self, *args: Any) -> Any:
        bound = self._signature.bind(None, *args)
        bound.apply_defaults()
        arguments, activity = dict(list(bound.arguments.items())[1:]), None
        if found := _patched_model():
            model, activity = found
            fp8.note_16_bit_head(model, "TRL's trainers take their log-probabilities from a 16-bit head")
        # ZeRO-3 takes a parameter away before backward, and only TRL's function fetches it again.
        sharded = any(hasattr(x, _modules.ZERO3_MARK) or is_dtensor(x) for x in args)
        reason = "the head is sharded" if sharded else self._ours.obstacle(**arguments)
        if reason is None:
            if activity is not None:
                activity.ran(f"{self._ours.OP}, for TRL")
            return self._ours.compute(**arguments)
        if activity is not None:
            activity.fallbacks.add(f"TRL runs its own head, because {reason}")
        if reason not in self._reported:
            self._reported.add(reason)
            warnings.warn(f"rooftile: TRL runs its own head, because {reason}", stacklevel=2)
        return self.original(*args)


def _patched_model() -> tuple[Module, Activity] | None:
    """Find the model whose head is running, if it is patched, and where its report notes what the head has run."""
    if torch.compiler.is_compiling():
        return None
    call = _trl.trl_head_call()
    model = call[0] if call else getattr(_trainer.running_trainer(), "model", None)
    for module in model.modules() if isinstance(model, Module) else ():
        if patch := forwards.find(module, ModelPatch):
            return module, patch.activity
    return None


def _function(module: str, name: str) -> Any:
    """Return TRL's autograd Function of this name, or None if TRL or that part of it is not installed."""
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != "trl":
            raise
        return None


def _require_agreement(function: Any, ours: Any) -> None:
    names, needed = list(inspect.signature(function.forward).parameters)[1:], inspect.signature(ours.compute).parameters
    # TRL 1.20 lacks the last argument, `vocab_size`.
    if names not in (list(needed), list(needed)[:-1]):
        raise RuntimeError(f"this TRL's {function.__name__} takes other arguments than patch_trl knows: {_ADVICE}")
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), use_backend("torch"):
        found, expected = (_results(run, ours.trials, len(names)) for run in (ours.compute, function.apply))
    try:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    except (AssertionError, TypeError) as error:
        raise RuntimeError(f"this TRL's {function.__name__} gives other results than ours: {_ADVICE}") from error


def _results(run: Callable[..., Any], trials: Callable[..., list[tuple[Any, ...]]], count: int) -> list[Any]:
    """Return each trial's outputs and the gradients of its first three arguments, without using the global RNG."""
    generator = torch.Generator().manual_seed(0)
    results: list[Any] = []

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    for args in trials(sample):
        sources = [x.requires_grad_() for x in args[:3]]
        outputs = run(*args[:count])
        ends = [y for y in outputs if y is not None and y.requires_grad]
        results += *outputs, *torch.autograd.grad(ends, sources, [sample(*y.shape) for y in ends])
    return results
