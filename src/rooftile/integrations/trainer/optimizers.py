"""Giving a trainer our AdamW where it would build PyTorch's, with its clipping done inside the step."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _torch, _trainer, _transformers
from rooftile.integrations.trainer import known
from rooftile.ops import dispatch
from rooftile.optim import AdamW

Choice = bool | Literal["compensated", "compact"]
_OPTIONS: dict[Choice, dict[str, Any]] = {
    True: {"rounding": "nearest"},
    "compensated": {"rounding": "compensated"},
    "compact": {"rounding": "compensated", "moment_bits": 8},
}
_CHOOSING = "get_optimizer_cls_and_kwargs"
_WATCHING = "on_pre_optimizer_step", "on_optimizer_step"
_LOST = (
    "rooftile: the trained weights have 16 bits, so small updates are rounded away. To keep them, pass "
    'RooftileCallback(optimizer="compensated"), or --optimizer compensated to rooftile run'
)


def check(choice: Any) -> None:
    if choice not in (False, *_OPTIONS):
        error = ValueError if isinstance(choice, str) else TypeError
        raise error(f'optimizer must be True, False, "compensated" or "compact", got {choice!r}')


def offer(trainer: Any, choice: Choice) -> None:
    """Make the trainer build our AdamW in place of PyTorch's, if it can.

    Call this before the trainer builds its optimiser. If "compensated" or "compact" is asked for and cannot be used,
    raise `ValueError`.
    """
    obstacle, is_named = (
        _why_not(trainer) or (_why_not_compact(trainer) if choice == "compact" else None),
        isinstance(choice, str),
    )
    if is_named and obstacle is not None:
        raise ValueError(f"optimizer={choice!r} cannot be used, because {obstacle}")
    if choice == "compact":
        narrow_weights(trainer.model)
    like = torch.empty(0, device=trainer.args.device)
    if choice and obstacle is None and (is_named or like.is_cpu or dispatch.select("adamw", like) != "torch"):
        setattr(trainer, _CHOOSING, _Offer(trainer, choice))


def _why_not(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled or _trainer.uses_first_fsdp(trainer) or trainer.args.device.type == "xla":
        return "DeepSpeed, XLA or FSDP1 handles the optimiser"
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return "the trainer has an optimiser already"
    if own := known.own_code_among(trainer, ["create_optimizer", "create_optimizer_and_scheduler", _CHOOSING]):
        return own
    if any(x.is_complex() for x in trainer.model.parameters()):
        return "the model has complex weights"
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    return None if name in ("adamw_torch", "adamw_torch_fused") else f"the trainer's optim is {name}"


def _why_not_compact(trainer: Any) -> str | None:
    if not trainer.args.bf16:
        return "the trainer does not compute in bf16"
    if trainer.model_init is not None or trainer.is_fsdp_enabled:
        return "model_init or FSDP would bring fp32 weights back"
    precomputes = getattr(trainer.args, "precompute_ref_log_probs", False)
    return "the reference's log-probabilities are precomputed with fp32 weights" if precomputes else None


class _Offer:
    """Replaces the trainer's `get_optimizer_cls_and_kwargs`, and returns our AdamW where that returns PyTorch's."""

    def __init__(self, trainer: Any, choice: Choice) -> None:
        self._choose, self._options, self.is_taken = getattr(type(trainer), _CHOOSING), _OPTIONS[choice], False
        self._model = trainer.model
        weights = trainer.model.named_parameters() if isinstance(choice, str) else ()
        self._narrow_dtypes = {name: x.dtype for name, x in weights if x.requires_grad and x.itemsize == 2}

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        kind, keywords = self._choose(*args, **kwargs)
        if kind is not torch.optim.AdamW or keywords.keys() - {"lr", "betas", "eps", "weight_decay", "fused"}:
            return kind, keywords
        # When a run is resumed, PEFT replaces its adapters with fp32 parameters, which are cast back here.
        for name, parameter in self._model.named_parameters():
            if name in self._narrow_dtypes:
                parameter.data = parameter.data.to(self._narrow_dtypes[name])
        self.is_taken = True
        return AdamW, keywords | self._options


def narrow_weights(model: Module) -> None:
    """Round the fp32 weights to bf16, except in quantised modules and where transformers keeps them in fp32."""
    kept = _transformers.kept_in_fp32(model)
    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(prefix, recurse=False))
        if all(type(x) is torch.nn.Parameter and x.is_floating_point() and x.itemsize > 1 for x in own.values()):
            for name, parameter in own.items():
                if parameter.dtype == torch.float32 and not any(part in name for part in kept):
                    parameter.data = parameter.data.bfloat16()


class Stepping:
    """Defers the trainer's gradient clipping to our optimiser's step, which then needs no pass to scale them."""

    def __init__(self, trainer: Any, choice: Choice) -> None:
        self._trainer, self._optimizer = trainer, getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self._norm: Tensor | None = None
        self._hook: Any = None
        was_offered = isinstance(offered := vars(trainer).get(_CHOOSING), _Offer) and offered.is_taken
        self.is_ours = was_offered and type(self._optimizer) is AdamW and self._optimizer.max_grad_norm is None
        if isinstance(choice, str) and not self.is_ours:
            raise ValueError(f"optimizer={choice!r} needs the callback in the trainer's constructor, or its attach")
        if not self.is_ours:
            return
        # With PyTorch's unfused AdamW, an overflow also skips the scheduler's step. Ours must behave the same.
        _torch.set_handles_loss_scaling(self._optimizer, bool(self._optimizer.defaults["fused"]))
        if self._may_clip_later():
            trained = {id(x) for group in self._optimizer.param_groups for x in group["params"]}
            self._others = [x for x in trainer.model.parameters() if id(x) not in trained]
            self._hook = self._optimizer.register_step_post_hook(self._note_norm)
            self._method = vars(trainer)[_trainer.CLIPPING_METHOD] = partial(
                self._clip, getattr(trainer, _trainer.CLIPPING_METHOD)
            )

    def notes(self) -> list[str]:
        if not self.is_ours:
            return []
        weights = (x for group in self._optimizer.param_groups for x in group["params"])
        loses = self._optimizer.rounding == "nearest" and any(x.itemsize == 2 for x in weights)
        return [f"rooftile: the optimiser is ours{', and clips within its step' * bool(self._hook)}", *[_LOST] * loses]

    def uninstall(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._optimizer.max_grad_norm = None
            if vars(self._trainer).get(_trainer.CLIPPING_METHOD) is self._method:
                del vars(self._trainer)[_trainer.CLIPPING_METHOD]

    def _may_clip_later(self) -> bool:
        trainer = self._trainer
        if known.own_code_among(trainer, _trainer.CLIPPING_METHODS) or not hasattr(trainer, _trainer.CLIPPING_METHOD):
            return False
        return trainer.accelerator.scaler is None and not trainer.accelerator.parallelism_config

    def _clip(self, clip: Any, *args: Any, **kwargs: Any) -> Any:
        """Defer the clipping, and return a tensor that the step will fill with the norm.

        If any other code could see the gradients before then, clip them now.
        """
        watched = any(known.has_callback_for(self._trainer, name) for name in _WATCHING)
        if watched or _hooks.count_of_step_hooks(self._optimizer) > 1 or any(x.grad is not None for x in self._others):
            return clip(*args, **kwargs)
        self._optimizer.max_grad_norm = self._trainer.args.max_grad_norm
        self._norm = torch.full((), torch.nan, dtype=torch.float32, device=self._trainer.args.device)
        return self._norm

    def _note_norm(self, optimizer: AdamW, *_: Any) -> None:
        if self._norm is not None and optimizer.grad_norm is not None:
            self._norm.copy_(optimizer.grad_norm)
        self._norm = optimizer.max_grad_norm = None
