"""The fused head.

While a model computes a loss, its head returns a stand-in for the logits, which records the scale and the cap that the
model's own code applies. Our `loss_function` then runs `linear_cross_entropy` on what the head was given.
"""

import math
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _hooks, _modules, _origins, _peft, _trainer, _transformers
from rooftile.integrations.transformers import closures, forwards, fp8, head_trial, outputs, readers, sharding, trials
from rooftile.integrations.transformers.assumptions import Code
from rooftile.integrations.transformers.calls import parameter_names
from rooftile.integrations.transformers.logits import USES_LOGITS, HeadCall, Logits, computed
from rooftile.integrations.transformers.report import Activity
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.layer import step
from rooftile.ops.cross_entropy.linear import linear_cross_entropy
from rooftile.ops.cross_entropy.op import cross_entropy
from rooftile.ops.head import census
from rooftile.runtime.checks import is_dtensor

# Holds the head that this thread's call has deferred, and its count of labels. The compiler cannot trace a ContextVar.
_THIS_THREAD = threading.local()
# A program may have replaced `F.cross_entropy` even before rooftile was imported.
_CROSS_ENTROPY = F.cross_entropy if _origins.is_pytorchs(F.cross_entropy) else None


class ModelPatch(forwards.Patch):
    """The model's patch, which decides for each call whether the logits are skipped."""

    def __init__(self, model: Any, skip_eval_logits: bool) -> None:
        super().__init__()
        self.skip_eval_logits, (self.uses_logits, self.leak) = skip_eval_logits, head_trial.findings(model)
        #: The callback sets this, since its user has not been told that a model's logits may be missing.
        self.only_for_trainer = False
        self.labels_position = parameter_names(type(model).forward).index("labels")
        self.loss = _LossFunction(model, self.activity)
        head = model.get_output_embeddings()
        #: The modules between the model and its head, which hand the stand-in on.
        self.holders = [name for name, x in model.named_modules() if name and x is not head and head in x.modules()]
        self.note = "cross_entropy, on logits that the model needs" if self.uses_logits else "linear_cross_entropy"

    def obstacle(self, model: Any) -> str | None:
        if model.loss_function is not self.loss or self.loss.replacement() is not None:
            return "the model's loss has changed"
        for name in self.holders:
            if _hooks.has_hooks(model.get_submodule(name)):
                return f"a hook watches its {name}, so cross_entropy gets the logits"
        head = model.get_output_embeddings()
        if _is_whole_linear(head) or (not torch.compiler.is_compiling() and sharding.is_sharded_linear(head)):
            return None
        return "the head has hooks or is not a plain Linear, so cross_entropy gets its logits"

    def forward(self, model: Any, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[self.labels_position] if len(args) > self.labels_position else kwargs.get("labels")
        if kwargs.get("fused_lm_head"):
            return self.original(model)(*args, **kwargs)
        if skip_logits is None:
            skip_logits = self._skips_by_default(model, labels, kwargs)
        if labels is None or not skip_logits or self.uses_logits:
            return self.original(model)(*args, **kwargs)
        # The head is looked up on each call, since adapters and resizing replace it.
        head, obstacle = model.get_output_embeddings(), self.obstacle(model)
        if obstacle is None and _is_whole_linear(head) and _switch_of(head) is None:
            obstacle = "the head was replaced, and the model has since run only compiled"
        if obstacle is not None:
            self.activity.fell_back(obstacle)
            return self.original(model)(*args, **kwargs)
        if torch.compiler.is_compiling():
            return outputs.without_stand_ins(self._with_stand_in(model, head, args, kwargs))
        size = math.prod(_modules.whole_shape(_modules.weight_of(head)))
        _THIS_THREAD.census = census.begun(*_unshifted(labels, kwargs.get("shift_labels")), size)
        leak = self.leak or ("its code has changed" if self.loss.code.changed(model) else None)
        call = readers.ModelCall(model, readers.labels_among(labels, kwargs.get("shift_labels")), leak)
        with readers.announced(call):
            output = outputs.without_stand_ins(
                self._with_stand_in(model, head, args, _without_cache(model, args, kwargs))
            )
        if call.skipped_positions and leak is None and USES_LOGITS in self.activity.fallbacks:
            # The trial did not take the path on which the model reads its logits, so the unlabelled ones were wrong.
            self.leak = USES_LOGITS
            return self.original(model)(*args, **kwargs)
        return output

    def _skips_by_default(self, model: Any, labels: Any, kwargs: dict[str, Any]) -> bool:
        if labels is None:
            if model.training and torch.is_grad_enabled():
                reason = "it gets no labels, as with Trainer's label_smoothing_factor or compute_loss_func"
                self.activity.fell_back(reason)
            return False
        # CPT passes embeddings and labels, and then computes a loss of its own from the logits.
        if kwargs.get("inputs_embeds") is not None and _peft.called_by_cpt():
            return False
        if not model.training:
            return self.skip_eval_logits
        if self.only_for_trainer and not _trainer.trainer_takes_only_the_loss():
            self.activity.fell_back("other code than Trainer's gets its output. If none reads logits, pass head=True")
            return False
        if _hooks.has_foreign_hooks(model, outputs_only=True):
            self.activity.fell_back("a hook watches the model's output, so cross_entropy gets the logits")
            return False
        return True

    def _with_stand_in(self, model: Any, head: Any, args: Any, kwargs: Any) -> Any:
        if not _is_whole_linear(head):
            with _modules.replacing_call(head, lambda x: Logits(HeadCall(head, x, self.activity, sharded=True))):
                return self.original(model)(*args, **kwargs)
        before, _THIS_THREAD.deferred = getattr(_THIS_THREAD, "deferred", None), (head, self.activity)
        try:
            return self.original(model)(*args, **kwargs)
        finally:
            _THIS_THREAD.deferred = before

    def undo(self, model: Any) -> None:
        if model.loss_function is self.loss:
            del vars(model)[_transformers.LOSS_FUNCTION]
            if self.loss.explicit is not None:
                model.loss_function = self.loss.explicit


class _Switch(forwards.Patch):
    """The head's patch, which returns a stand-in for the logits while the model's call has deferred the head."""

    def forward(self, head: Any, /, *args: Any, **kwargs: Any) -> Any:
        deferred = getattr(_THIS_THREAD, "deferred", None)
        if deferred is None or deferred[0] is not head:
            return self.original(head)(*args, **kwargs)
        (hidden,) = *args, *kwargs.values()
        return Logits(HeadCall(head, hidden, deferred[1]))


def _without_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with the KV cache turned off, if the model is training and only its config asks for one."""
    if not model.training or len(args) > 2 or not readers.only_config_caches(model, kwargs):
        return kwargs
    # With a cache, transformers takes no notice of the documents that positions mark. A mask has the same effect.
    unmasked = len(args) < 2 and kwargs.get("attention_mask") is None and kwargs.get("position_ids") is not None
    ones = {"attention_mask": torch.ones_like(kwargs["labels"])} if unmasked else {}
    return kwargs | ones | {"use_cache": False}


def _is_whole_linear(head: Module) -> bool:
    """Whether the head is a plain Linear, perhaps with a LoRA adapter or as PEFT's trainable copy."""
    found = peft.projection_of(head)
    return not isinstance(found, str) and found.quantization is None


def _switch_of(head: Module) -> _Switch | None:
    """Return the head's `_Switch`, after installing one if need be. While compiling, a missing one gives None."""
    if not isinstance(forwards.outermost(head), _Switch) and not torch.compiler.is_compiling():
        if not isinstance(forwards.outermost(head), fp8.Fp8Patch):
            forwards.uninstall(head)
        forwards.install(head, _Switch())
    patch = forwards.outermost(head)
    return patch if isinstance(patch, _Switch) else None


def _unshifted(labels: Tensor, shift_labels: Tensor | None) -> tuple[Tensor, int]:
    """Return the tensor that holds the targets, and the position in each row at which they begin."""
    return (labels, 1) if shift_labels is None else (shift_labels, 0)


class _LossFunction:
    """The patched model's `loss_function`. It hides `model.loss_type`, and so honours that itself."""

    def __init__(self, model: Any, activity: Activity) -> None:
        self.model, self.activity = forwards.Owner(model), activity
        #: The loss that the model had been assigned, as opposed to the one that its `loss_type` names.
        self.explicit = vars(model).get(_transformers.LOSS_FUNCTION)
        self.equivalent = model.loss_function, _loss_utils().fixed_cross_entropy
        self.code = Code(type(model))

    def replacement(self) -> Any:
        """Return the loss that the unpatched model would use now, or None if ours still equals it."""
        by_type = _loss_utils().LOSS_MAPPING
        loss = self.explicit or by_type.get(getattr(self.model.get(), "loss_type", None), by_type["ForCausalLM"])
        same = (loss, _loss_utils().fixed_cross_entropy) == self.equivalent and F.cross_entropy is _CROSS_ENTROPY
        return None if same else loss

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
        """Compute the loss from the same arguments as transformers' `ForCausalLMLoss`."""
        if isinstance(logits, Logits) and logits.value is not None:
            logits = logits.value
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        device = (logits.call.hidden if isinstance(logits, Logits) else logits).device
        target = target.to(device)
        count = num_items_in_batch.to(device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        options: dict[str, Any] = {"ignore_index": ignore_index, "normalizer": count}
        if isinstance(logits, Logits):
            if not torch.compiler.is_compiling():
                counted = vars(_THIS_THREAD).pop("census", None)
                if counted is not None and counted.is_of(*_unshifted(labels, shift_labels), ignore_index):
                    options["skip_ignored"] = counted
            loss = self._fused_loss(logits, target, options)
        else:
            self.activity.ran("cross_entropy")
            loss = cross_entropy(logits, target.reshape(logits.shape[:-1]), **options)
        return _nan_without_labels(loss.to_local() if is_dtensor(loss) else loss, target, ignore_index, count)

    def _fused_loss(self, logits: Logits, target: Tensor, options: dict[str, Any]) -> Any:
        options |= {"logit_scale": logits.scale * (logits.cap or 1.0), "softcap": logits.cap}

        def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            # A `device_map` may have put the head on another device than the hidden states.
            hidden, targets = hidden.to(weight.device), target.reshape(hidden.shape[:-1]).to(weight.device)
            if isinstance(options["normalizer"], Tensor):
                options["normalizer"] = options["normalizer"].to(weight.device)
            recipe = fp8.recipe_of_head(logits.call.head, weight)
            if not logits.call.sharded:
                weight, options["max_workspace_bytes"] = step.head_operands(weight)
            return linear_cross_entropy(hidden, weight, targets, linear_bias=bias, recipe=recipe, **options)

        self.activity.ran("linear_cross_entropy")
        call = logits.call
        call.fused = True
        if call.sharded:
            return sharding.loss_inside(call.head, call.hidden, loss)
        found = peft.projection_of(call.head)
        assert not isinstance(found, str)
        options["lora"] = found.adapter
        return loss(call.hidden, found.weight, found.bias)


def _nan_without_labels(loss: Tensor, target: Tensor, ignore_index: int, count: Any) -> Tensor:
    """Make the loss NaN if there are no labels, as in the plain model. Trainer leaves such a loss out of its means."""
    if count is not None and not isinstance(count, Tensor):
        return loss if count else loss + torch.nan
    counted = (target != ignore_index).any() if count is None else count.reshape(()) != 0
    return loss.where(counted.to(loss.device), torch.nan)


def _loss_utils() -> Any:
    """Import transformers' losses on first use, since rooftile does not need transformers."""
    from transformers.loss import loss_utils

    return loss_utils


def _match(module: Any) -> bool:
    return hasattr(type(module), "loss_function") and module.get_output_embeddings() is not None


def _probe(model: Any, request: Request) -> ModelPatch:
    if "labels" not in parameter_names(type(model).forward) or "loss_function" not in closures.names_in(
        type(model).forward
    ):
        raise Unsuited("it does not compute its loss through `loss_function`")
    if model.loss_function is not _loss_utils().ForCausalLMLoss:
        raise Unsuited("its loss is not the causal language model's")
    if F.cross_entropy is not _CROSS_ENTROPY:
        raise Unsuited("something has replaced PyTorch's cross_entropy")
    logits, labels = trials.sample(1, 5, 8), torch.arange(5, device="cpu")[None]
    found = trials.run(model.loss_function, logits, labels, vocab_size=8)
    if not trials.agrees(found, F.cross_entropy(logits[0, :-1], labels[0, 1:])):
        raise Unsuited("its loss differs from cross entropy")
    return ModelPatch(model, request.skip_eval_logits)


def _install(model: Any, patch: ModelPatch) -> None:
    model.loss_function = patch.loss
    forwards.install(model, patch)
    head = model.get_output_embeddings()
    if _is_whole_linear(head):
        _switch_of(head)


RULE = Rule("head", _match, _probe, _install)
