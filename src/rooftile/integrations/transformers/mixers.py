"""The patch for a hybrid model's recurrent mixer. Given a `Mask`, it runs ours, whose state stays within a document."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations import peft
from rooftile.integrations.compat import _hooks, _modules, _transformers
from rooftile.integrations.transformers import forwards, lora, mixer_forms, norm, trials
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.attention_forms import MASK
from rooftile.integrations.transformers.calls import DOCUMENT_KEYWORDS, LOSS_KEYWORDS, Signature
from rooftile.integrations.transformers.masks import Mask
from rooftile.integrations.transformers.mixer_forms import MixerForm
from rooftile.integrations.transformers.rule import Request, Rule
from rooftile.layer.engine import Context
from rooftile.layer.recurrent import delta_rule
from rooftile.layer.recurrent.delta_rule import DeltaOperands
from rooftile.layer.recurrent.mixers import Filter, GatedDelta, History, Mixer, run_mixer
from rooftile.layer.spec import is_closed
from rooftile.sampling.cache import CannotSample

_HARMLESS = {MASK, "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", *LOSS_KEYWORDS}


class MixerPatch(forwards.Patch):
    # The patch may stay idle, since it never gets a `Mask` in a layer that the engine does not run.
    dormant = True

    def __init__(self, module: Module, form: MixerForm) -> None:
        super().__init__()
        self.form, self.signature = form, Signature(module)
        self.note = "causal_conv1d" if form.heads is None else "causal_conv1d, gated delta rule"
        self.assumptions = Assumptions(module, ignoring=[*_modules.children(module), "layer_idx"])

    def obstacle(self, module: Any) -> str | None:
        if type(_modules.children(module)[self.form.filter]) is not torch.nn.Conv1d:
            return "its convolution has been replaced"
        return self.assumptions.broken(module)

    def keeps_zeros(self, module: Module) -> bool:
        """Whether masked tokens at the start of a row leave no state, so that they need not be computed."""
        children = _modules.children(module)
        inputs = [peft.projection_of(children[name]) for name in self.form.inputs]
        return all(not isinstance(x, str) and x.bias is None for x in (*inputs, children[self.form.filter]))

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(mask := kwargs.get(MASK), Mask):
            return self.original(module)(*args, **kwargs)
        arguments = self.signature.bind(args, kwargs)
        hidden = arguments.pop(self.signature.names[0])
        if obstacle := self.obstacle(module) or self._why_not_now(module, hidden, mask, arguments):
            if mask.cache is not None:
                raise CannotSample(f"a recurrent mixer is not ours to run: {obstacle}")
            self.activity.fell_back(obstacle, expected=_transformers.passes_cache(arguments))
            own = partial(self.original(module), **arguments | {MASK: mask.own()})
            return mask.layout.pack(own(mask.layout.unpack(hidden))) if mask.layout.size else own(hidden)
        mixer = self.form.of(module, lora.read(module, self.form.linears, hidden))
        return run_mixer(mixer, *self._history(hidden, mask), hidden)

    def read(self, module: Module, like: Tensor) -> Mixer | str:
        """Return the mixer's spec if it is closed, or else a string."""
        children = _modules.children(module)
        filter = children[self.form.filter]
        if self.obstacle(module) or _hooks.has_hooks(filter) or _why_not_whole(filter, like):
            return "its convolution is not ours to run"
        mixer = self.form.of(module, lora.read(module, self.form.linears, like))
        if isinstance(mixer, GatedDelta):
            mixer = mixer._replace(norm=norm.read_gated(children["norm"], like))
        return mixer if is_closed(mixer) else "it calls a module"

    def context(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Context | None:
        """Return the context in which the engine runs the mixer's spec, or None if the module must be called."""
        arguments = self.signature.bind(args, kwargs)
        hidden, mask = arguments.pop(self.signature.names[0]), kwargs.get(MASK)
        if not isinstance(mask, Mask) or self._why_not_now(module, hidden, mask, arguments):
            return None
        history, present = self._history(hidden, mask)
        return Context(history=history, present=present)

    def _history(self, hidden: Tensor, mask: Mask) -> tuple[History, Tensor | None]:
        """Note that our mixer runs. Return the tokens' history, and which tokens are not padding."""
        self.activity.ran(self.note)
        if self.form.heads and not hidden.is_cpu and (reason := delta_rule.why_in_pytorch(hidden)):
            self.activity.fell_back(f"the delta rule runs in plain PyTorch, since {reason}")
        present = mask.own()
        if present is not None and mask.layout.size:
            present = mask.layout.reach.present
        return mask.call.history(mask.layout, hidden.device) if mask.cache is None else mask.cache.history(), present

    def _why_not_now(self, module: Any, hidden: Any, mask: Mask, arguments: dict[str, Any]) -> str | None:
        if _transformers.passes_cache(arguments):
            return "it fills a cache: pass use_cache=False"
        # If the positions mark documents, the keywords for documents only repeat them.
        allowed = _HARMLESS | DOCUMENT_KEYWORDS if mask.call.has_documents else _HARMLESS
        for name, x in arguments.items():
            if name not in allowed and not isinstance(x, bool | None):
                return f"it is given {name}"
        if type(hidden) is not Tensor or hidden.dim() != 3 or not hidden.numel():
            return "its hidden states are not a plain (batch, length, channels)"
        return _why_not_whole(_modules.children(module)[self.form.filter], hidden)

    def run_alone(self, copy: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """In a trial, run the mixer's children as if no token had a history."""
        mixer = self.form.of(copy, [_modules.children(copy)[name] for name in self.form.linears])
        return mixer.run(_NoHistory(), self.signature.bind(args, kwargs)[self.signature.names[0]])


def _why_not_whole(convolution: Any, like: Tensor) -> str | None:
    is_here = forwards.is_whole(weight := convolution.weight) and weight.device == like.device
    return None if is_here else "its convolution's weight is sharded or offloaded"


class _NoHistory:
    def convolve(self, x: Tensor, filter: Filter) -> Tensor:
        return x.sin()

    def delta_rule(self, operands: DeltaOperands) -> Tensor:
        q, k, v, decay, strength = operands
        return v * (2 + (q * k).mean((2, 3), keepdim=True) + (decay * strength)[..., None].sin())


def patch_of(module: Module) -> MixerPatch | None:
    return forwards.find(module, MixerPatch)


def _probe(module: Module, request: Request) -> MixerPatch:
    trials.require_own_forward(module)
    return MixerPatch(module, mixer_forms.form_of(module, request))


RULE = Rule("mixer", lambda x: mixer_forms.guessed_form(x) is not None, _probe, keyword="attention", optional=True)
