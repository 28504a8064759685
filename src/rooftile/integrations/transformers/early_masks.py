"""A multimodal model that makes its decoder's masks, as Gemma 3 does, so that an image's tokens can see one another.

A batch of text alone needs only the usual ones. Those are left to the decoder, where our attention takes their place.
"""

from functools import partial
from typing import Any

import torch
from torch.nn import Module

from rooftile.integrations.transformers import attention, closures, forwards, trials
from rooftile.integrations.transformers.assumptions import Code
from rooftile.integrations.transformers.rule import Request, Rule

_MAKER = "create_masks_for_generate"
_USUAL_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "cache", "past_key_values", "position_ids"}


class _EarlyMasksPatch(forwards.Patch):
    dormant = True

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.code, self.rebound = Code(type(model)), closures.Rebound(type(model), _leaving_usual_masks)

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not forwards.in_use(model) or self.code.changed(model):
            return self.original(model)(*args, **kwargs)
        return self.rebound.forward(model, *args, **kwargs)


def _leaving_usual_masks(forward: Any) -> Any:
    return closures.with_globals(forward, {_MAKER: partial(_unless_usual, closures.globals_of(forward)[_MAKER])})


def _unless_usual(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args or not kwargs.keys() <= _USUAL_ARGUMENTS:
        return make(*args, **kwargs)
    causal = getattr(kwargs["config"], "use_bidirectional_attention", None) in (None, False, "vision")
    return kwargs["attention_mask"] if causal else make(**kwargs)


def _match(module: Module) -> bool:
    return _MAKER in closures.names_in(type(module).forward) and any(map(attention.is_decoder, module.children()))


def _probe(model: Module, request: Request) -> _EarlyMasksPatch:
    trials.require_own_forward(model)
    return _EarlyMasksPatch(model)


RULE = Rule("attention", _match, _probe)
