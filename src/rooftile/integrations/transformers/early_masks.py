"""The patch for a multimodal model that makes its decoder's masks, as Gemma 3 does for its images' tokens.

A batch of text alone needs only causal masks. We leave those for the decoder to make, so that our attention can replace
them. Any other mask goes to the decoder as a `MaskRequest`, so that the layers can still skip the padding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _hooks, _modules
from rooftile.integrations.transformers import attention, closures, decoder, forwards, masks, trials
from rooftile.integrations.transformers.config_view import ConfigView, with_config
from rooftile.integrations.transformers.rule import Request, Rule

# With any of these arguments, the model may let some tokens see later ones.
_IMAGES = "token_type_ids", "mm_token_type_ids", "pixel_values", "pixel_values_videos", "mm_encoder_outputs"


class _EarlyMasksPatch(forwards.Patch):
    dormant = True

    def __init__(self, model: Module) -> None:
        super().__init__()
        #: Whether the model's masks for images come from a separate function, and go straight to the decoder.
        self.takes_images = "create_masks_for_vision_model" in closures.names_in(type(model).forward)

    def forward(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("attention_mask")
        has_images = any(kwargs.get(x) is not None for x in _IMAGES)
        usual = not args[1:] and (self.takes_images or not has_images) and isinstance(given, Tensor | None)
        if torch.compiler.is_compiling() or not usual or not forwards.in_use(model) or not _reaches_our_patch(model):
            return self.original(model)(*args, **kwargs)
        decoder.register()
        make = decoder.MaskRequest if has_images else partial(_unless_usual, decoder.UnmadeMask(given))
        view = ConfigView(model.config, text_config=attention.making(model.config.get_text_config(), make))
        return self.original(with_config(model, view))(*args, **kwargs)


def _unless_usual(unmade: decoder.UnmadeMask, config: Any, mask_function: Any, **arguments: Any) -> Any:
    pattern = masks.pattern_of(mask_function, masks.Pattern())
    causal = getattr(config, "use_bidirectional_attention", None) in (None, False, "vision")
    if causal and pattern is not None and pattern.causal:
        return unmade
    return decoder.MaskRequest(config, mask_function, **arguments).made()


def _has_patched_decoder(model: Module) -> bool:
    return any(isinstance(forwards.find(x, decoder.DecoderPatch), decoder.DecoderPatch) for x in model.children())


def _reaches_our_patch(model: Module) -> bool:
    """Whether only the decoder's patch will see the stand-ins for the masks."""
    found = [x for x in model.children() if forwards.find(x, decoder.DecoderPatch) is not None]
    seen = (_modules.is_compiled(x) or _hooks.has_foreign_hooks(x, keywords_only=True) for x in found)
    return bool(found) and all(map(forwards.outermost, found)) and not any(seen)


def _match(module: Module) -> bool:
    return "create_masks_for_generate" in closures.names_in(type(module).forward) and _has_patched_decoder(module)


def _probe(model: Module, request: Request) -> _EarlyMasksPatch:
    trials.require_own_forward(model)
    return _EarlyMasksPatch(model)


RULE = Rule("attention", _match, _probe)
