"""The fused head.

While a model computes a loss, its head returns a stand-in for the logits, which records the scale and the cap that the
model's own code applies. Our `loss_function` then runs `linear_cross_entropy` on what the head was given.
"""

import inspect
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import _compat, peft
from rooftile.integrations.transformers import closures, forwards, outputs, sharding, trials
from rooftile.integrations.transformers.deferred import computed
from rooftile.integrations.transformers.fp8 import Fp8Patch
from rooftile.integrations.transformers.logits import USES_LOGITS, HeadCall, Logits
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.ops.head import census
from rooftile.runtime.checks import is_dtensor


class ModelPatch(forwards.Patch):
    """It decides, for each call of the model, whether the logits are skipped."""

    def __init__(self, model: Any, skip_eval_logits: bool, uses_logits: bool) -> None:
        super().__init__()
        self.skip_eval_logits, self.uses_logits = skip_eval_logits, uses_logits
        self.labels_position = _parameter_names(model).index("labels")
        self.loss = _Loss(model, self.activity)
        head = model.get_output_embeddings()
        #: The modules between the model and its head, which hand the stand-in on.
        self.holders = [name for name, x in model.named_modules() if name and x is not head and head in x.modules()]
        self.note = "cross_entropy, on logits that the model needs" if uses_logits else "linear_cross_entropy"

    def obstacle(self, model: Any) -> str | None:
        if model.loss_function is not self.loss or self.loss.replacement() is not None:
            return "the model's loss has changed"
        for name in self.holders:
            if _compat.has_hooks(model.get_submodule(name)):
                return f"a hook watches its {name}, so cross_entropy gets the logits"
        head = model.get_output_embeddings()
        if _has_fp8(head):
            return "the head is in FP8, so cross_entropy gets its logits"
        if _is_whole_linear(head) or (not torch.compiler.is_compiling() and sharding.is_sharded_linear(head)):
            return None
        return "the head has hooks or is not a plain Linear, so cross_entropy gets its logits"

    def forward(self, model: Any, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[self.labels_position] if len(args) > self.labels_position else kwargs.get("labels")
        if skip_logits is None:
            if labels is None and model.training and torch.is_grad_enabled():
                self.activity.fell_back(
                    "it gets no labels, as with Trainer's label_smoothing_factor or compute_loss_func"
                )
            # CPT passes embeddings and labels, and then computes a loss of its own from the logits.
            needed = kwargs.get("inputs_embeds") is not None and _compat.called_by_cpt()
            skip_logits = (model.training or self.skip_eval_logits) and not needed
        if labels is None or not skip_logits or self.uses_logits:
            return self.original(model)(*args, **kwargs)
        # The head is looked up on each call, since adapters and resizing replace it.
        head, obstacle = model.get_output_embeddings(), self.obstacle(model)
        if obstacle is None and not torch.compiler.is_compiling():
            self.loss.census = census.begun(*_unshifted(labels, kwargs.get("shift_labels")), head.weight)
        if obstacle is None and not _is_whole_linear(head):
            with _compat.replacing_call(head, lambda x: Logits(HeadCall(head, x, self.activity, sharded=True))):
                return outputs.without_stand_ins(self.original(model)(*args, **kwargs))
        switch = _switch_of(head) if obstacle is None else None
        if switch is None:
            self.activity.fell_back(obstacle or "the head was replaced, and the model has since run only compiled")
            return self.original(model)(*args, **kwargs)
        switch.deferring_for = self.activity
        try:
            output = self.original(model)(*args, **kwargs)
        finally:
            switch.deferring_for = None
        return outputs.without_stand_ins(output)

    def undo(self, model: Any) -> None:
        if model.loss_function is self.loss:
            del vars(model)[_compat.LOSS_FUNCTION]
            if self.loss.explicit is not None:
                model.loss_function = self.loss.explicit


class _Switch(forwards.Patch):
    """On the head. While `deferring_for` is set, the head returns a stand-in."""

    def __init__(self) -> None:
        super().__init__()
        self.deferring_for: Activity | None = None

    def forward(self, head: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.deferring_for is None:
            return self.original(head)(*args, **kwargs)
        (hidden,) = *args, *kwargs.values()
        return Logits(HeadCall(head, hidden, self.deferring_for))


def _is_whole_linear(head: Module) -> bool:
    """Whether it is a plain Linear, perhaps with a LoRA adapter or as PEFT's trainable copy."""
    found = peft.projection_of(head)
    return not isinstance(found, str) and found.unpack is None


def _has_fp8(head: Module) -> bool:
    return any(forwards.find(module, Fp8Patch) is not None for module in head.modules())


def _switch_of(head: Module) -> _Switch | None:
    """The head's switch, which is installed if need be. That cannot be done while compiling."""
    if not isinstance(forwards.outermost(head), _Switch) and not torch.compiler.is_compiling():
        forwards.uninstall(head)
        forwards.install(head, _Switch())
    patch = forwards.outermost(head)
    return patch if isinstance(patch, _Switch) else None


def _unshifted(labels: Tensor, shift_labels: Tensor | None) -> tuple[Tensor, int]:
    """The tensor that holds the targets, and the position in each row at which they begin."""
    return (labels, 1) if shift_labels is None else (shift_labels, 0)


class _Loss:
    """The patched model's `loss_function`. It hides `model.loss_type`, and so honours that itself."""

    def __init__(self, model: Any, activity: Activity) -> None:
        self.model, self.activity = model, activity
        #: The loss that the model had been assigned, as opposed to the one that its `loss_type` names.
        self.explicit = vars(model).get(_compat.LOSS_FUNCTION)
        self.equivalent = model.loss_function, _loss_utils().fixed_cross_entropy
        #: That of the call in progress, until the loss takes it.
        self.census: census.Census | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"census": None}

    def replacement(self) -> Any:
        """The loss that the unpatched model would use now, if that is no longer the one that ours equals."""
        by_type = _loss_utils().LOSS_MAPPING
        loss = self.explicit or by_type.get(getattr(self.model, "loss_type", None), by_type["ForCausalLM"])
        return None if (loss, _loss_utils().fixed_cross_entropy) == self.equivalent else loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replacement = self.replacement()
        if replacement is None:
            return self._causal_lm_loss(*args, **kwargs)
        args, kwargs = computed((args, kwargs))
        return replacement(*args, **kwargs)

    def _causal_lm_loss(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        """It has the arguments of transformers' `ForCausalLMLoss`."""
        if isinstance(logits, Logits) and logits.value is not None:
            logits = logits.value
        rows = logits.call.hidden if isinstance(logits, Logits) else logits
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.to(rows.device)
        count = num_items_in_batch.to(rows.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        options: dict[str, Any] = {"ignore_index": ignore_index, "normalizer": count}
        if not isinstance(logits, Logits):
            self.activity.ran("cross_entropy")
            value: Any = cross_entropy(logits, target.reshape(logits.shape[:-1]), **options)
            return value.to_local() if is_dtensor(value) else value
        options |= {"logit_scale": logits.scale * (logits.cap or 1.0), "softcap": logits.cap}
        if not torch.compiler.is_compiling():
            counted, self.census = self.census, None
            if counted is not None and counted.is_of(*_unshifted(labels, shift_labels), ignore_index):
                options["skip_ignored"] = counted

        def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            return linear_cross_entropy(hidden, weight, target.reshape(hidden.shape[:-1]), linear_bias=bias, **options)

        self.activity.ran("linear_cross_entropy")
        call = logits.call
        call.fused = True
        if call.sharded:
            return sharding.loss_inside(call.head, call.hidden, loss)
        found = peft.projection_of(call.head)
        assert not isinstance(found, str)
        options["lora"] = found.adapter
        return loss(call.hidden, found.weight, found.bias)


def _loss_utils() -> Any:
    """Imported late, since rooftile does not need transformers."""
    from transformers.loss import loss_utils

    return loss_utils


def _parameter_names(model: Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)[1:]


def _match(module: Any) -> bool:
    return hasattr(type(module), "loss_function") and module.get_output_embeddings() is not None


def _probe(model: Any, request: Request) -> ModelPatch:
    if "labels" not in _parameter_names(model) or "loss_function" not in closures.names_in(type(model).forward):
        raise Unsuited("it does not compute its loss through `loss_function`")
    if model.loss_function is not _loss_utils().ForCausalLMLoss:
        raise Unsuited("its loss is not the causal language model's")
    logits, labels = trials.sample(1, 5, 8), torch.arange(5, device="cpu")[None]
    found = trials.run(model.loss_function, logits, labels, vocab_size=8)
    if not trials.agrees(found, F.cross_entropy(logits[0, :-1], labels[0, 1:])):
        raise Unsuited("its loss differs from cross entropy")
    return ModelPatch(model, request.skip_eval_logits, _uses_logits(model))


def _install(model: Any, patch: ModelPatch) -> None:
    model.loss_function = patch.loss
    forwards.install(model, patch)
    head = model.get_output_embeddings()
    if _is_whole_linear(head) and not _has_fp8(head):
        _switch_of(head)


def _uses_logits(model: Any) -> bool:
    """Whether the model's forward, tried around an empty backbone, needs the values of its logits.

    If the trial fails before it can tell, a real call finds out.
    """
    head, call = model.get_output_embeddings(), _TrialCall()

    def hollow(module: Module) -> Any:
        if module is head:
            return trials.Stub(lambda *_: Logits(call))
        if head not in module.modules():
            return _Backbone(module) if hasattr(module, "config") else trials.Stub(lambda x, *_: x)
        return trials.replica(module, {name: hollow(child) for name, child in module.named_children()})

    replica = hollow(model)
    replica.loss_function = lambda *args, **kwargs: trials.sample(1)[0]
    tokens = torch.zeros(1, 5, dtype=torch.int64, device="cpu")
    with suppress(Unsuited):
        trials.run(replica.forward, **trials.required_arguments(model) | {"input_ids": tokens, "labels": tokens})
    return call.needed


class _TrialCall(HeadCall):
    def __init__(self) -> None:
        self.needed = False

    def run(self) -> Any:
        self.needed = True
        raise Unsuited(USES_LOGITS)


class _Backbone(Module):
    """In the trial, a model inside the model. It has the real one's settings, and computes nothing."""

    def __init__(self, real: Module) -> None:
        super().__init__()
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.real, name)
        return _Backbone(value) if isinstance(value, Module) else value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _HiddenStates()


class _HiddenStates:
    """A backbone's output, in which every other field is None."""

    def __getitem__(self, index: Any) -> Tensor:
        return trials.sample(1, 5, 8)

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


RULE = Rule("head", _match, _probe, _install)
