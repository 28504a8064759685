"""The patch for a decoder. The decoder runs its own code, and a `DecoderCall` answers each request for a mask."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from rooftile.integrations.compat import _hooks, _modules, _transformers
from rooftile.integrations.transformers import (
    attention,
    closures,
    forwards,
    hollow,
    layers,
    mask_trial,
    masks,
    merging,
    mixers,
    mixing,
    readers,
    sharing,
    trials,
)
from rooftile.integrations.transformers.assumptions import Code
from rooftile.integrations.transformers.attention import AttentionPatch, is_attention
from rooftile.integrations.transformers.calls import CALL, Signature
from rooftile.integrations.transformers.classifiers import ClassifierPatch
from rooftile.integrations.transformers.config_view import NAME, NAME_FOR_FLASH
from rooftile.integrations.transformers.decoder_call import DecoderCall, SamplingCall
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited, feature
from rooftile.layer.graphs import Graphs
from rooftile.layer.layout import Layout
from rooftile.layer.spec import LayerSpec, has_dropout
from rooftile.layer.survey import Fetch

# With any other argument, such as a vision tower's features, a decoder may work on the hidden states between layers.
_USUAL = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "use_cache", "return_dict"}
# Models with these names read positions of their own choice, which may be padding. Only a patched classifier tells the
# decoder which.
_POOLING = "ForSequenceClassification", "ForQuestionAnswering", "ForMultipleChoice"
SAMPLE = "sample"


class UnmadeMask:
    """What a multimodal model gives its decoder in place of a finished mask, so that the decoder makes its own."""

    def __init__(self, attention_mask: Tensor | None) -> None:
        self.attention_mask = attention_mask


class MaskRequest:
    """What a multimodal model gives its decoder for each kind of layer, if the decoder cannot make that mask itself."""

    def __init__(self, config: Any, mask_function: Any, **arguments: Any) -> None:
        self.config, self.arguments = config, arguments | {"mask_function": mask_function}

    def made(self) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        make = ALL_MASK_ATTENTION_FUNCTIONS.get(getattr(self.config, _transformers.IMPLEMENTATION))
        return make and make(config=self.config, **self.arguments)


class DecoderPatch(forwards.Patch):
    note = "attention"

    def __init__(self, decoder: Module, attentions: list[AttentionPatch], found: mask_trial.MaskFindings) -> None:
        super().__init__()
        self.has_sinks, self.ignores_ones = all(patch.has_sinks for patch in attentions), found.ignores_ones
        #: Whether the decoder has patched recurrent mixers, and passes keywords on to their layers.
        self.is_hybrid = found.passes_keywords
        self.signature, self.always_unpads = Signature(decoder), False
        #: The tree of the children that take a `Mask` or contain a module that does, with a record of each one's code.
        self.routes = _routes(decoder)
        self._trials: dict[Hashable, mixing.MixingFindings] = {}
        self._graphs: dict[torch.device, Graphs] = {}
        #: The tokens of the latest batch that had no mask.
        self.last_unmasked: Fetch | None = None
        #: The bytes of one cached token and of one row's recurrent states, as of the latest sampling.
        self.slot_bytes = self.state_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trials": {}, "_graphs": {}, "last_unmasked": None}

    def obstacle(self, decoder: Any) -> str | None:
        return attention.why_replaced(decoder.config)

    def forward(self, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            described = kwargs.get("attention_mask") is not None or kwargs.get("position_ids") is not None
            if decoder.training and described:
                self.activity.fell_back("the whole decoder is compiled: compile its layers")
            return self.original(decoder)(*args, **kwargs)
        if isinstance(given := kwargs.get("attention_mask"), dict):
            unmade = [x for x in given.values() if isinstance(x, UnmadeMask)]
            given = unmade[0] if unmade else given
        if isinstance(given, UnmadeMask):
            kwargs["attention_mask"] = given.attention_mask
        window = merging.current() if forwards.in_use(decoder) else None
        output = window and window.answer(self, decoder, self.signature.bind(args, kwargs))
        return self.run(decoder, args, kwargs) if output is None else output

    def run(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.signature.bind(args, kwargs)
        given = x if isinstance(x := kwargs.get("attention_mask"), dict) else {}
        requests = {name: x for name, x in given.items() if isinstance(x, MaskRequest)}
        if not self.applies(decoder) or self._declines(decoder, arguments):
            kwargs |= {"attention_mask": given | {name: x.made() for name, x in requests.items()}} if requests else {}
            return self.original(decoder)(*args, **kwargs)
        register()
        unusual = [
            x for x in self.signature.names if x not in _USUAL and arguments[x] is not self.signature.defaults[x]
        ]
        kind = DecoderCall if readers.cache_in_use() is None else SamplingCall
        call = kind(self, decoder, arguments, not unusual)
        if self.ignores_ones and not args and (tokens := _tokens_of_a_bare_batch(kwargs)) is not None:
            # Given no mask, transformers would wait for the GPU to look for documents in its own positions.
            kwargs["attention_mask"] = call.all_present = tokens.new_ones(tokens.shape, dtype=torch.bool)
        if requests:
            call.takes_any_pattern = True
            kwargs["attention_mask"] = given | {
                name: call.mask(x.config, **x.arguments) for name, x in requests.items()
            }
        if self.is_hybrid and call.reaches_the_layers:
            kwargs[CALL] = call
        output = attention.with_our_interfaces(self, decoder, call.mask, args, kwargs)
        if not call.made_a_mask:
            self.activity.fell_back("it was given a finished mask")
        return output if call.packed is None else _with_router_logits_unpacked(output, call.packed)

    def _declines(self, decoder: Any, arguments: dict[str, Any]) -> bool:
        if "attentions" in readers.recorded_outputs(decoder, arguments):
            self.activity.fell_back("the attention weights are asked for")
        elif not isinstance(keep := arguments.get("logits_to_keep", 0), Tensor) and keep:
            self.activity.fell_back("it is given logits_to_keep, and may drop positions between its layers")
        else:
            return False
        return True

    def why_masks_are_not_handed_on(self, decoder: Module) -> str | None:
        """Say why a `Mask` might no longer reach attention untouched, as it did when the decoder was patched."""
        return "a hook watches every module" if _hooks.has_global_hooks() else _why_not_along(decoder, self.routes)

    def why_mixers_are_unknown(self, decoder: Module) -> str | None:
        """Say why some layer's tokens may meet in a way that no layout describes."""
        for layer in layers.of(decoder):
            mixer = layers.recurrent_mixer(layer) if self.is_hybrid else None
            patch = None if mixer is None else mixers.patch_of(mixer)
            if patch is not None and (obstacle := patch.obstacle(mixer)):
                return f"a recurrent mixer runs its own code: {obstacle}"
            if patch is None and any(map(mixers.patch_of, _modules.children(_modules.unwrapped(layer)).values())):
                return "a layer does not only hand its mask on to its recurrent mixer"
            if patch is None and not _has_attention(layer):
                return "a layer has no attention, and may mix tokens in another way"
        return None

    def mixing(self, decoder: Any, closed: Mapping[Module, LayerSpec]) -> mixing.MixingFindings:
        """Return whether the decoder mixes tokens outside attention.

        The trial runs again only if the decoder has changed. A closed layer is known to treat each token separately.
        """
        all_layers = layers.of(decoder)
        others = [x for x in decoder.children() if not (isinstance(x, ModuleList) and len(x) and x[0] in all_layers)]
        parts = [has_dropout(closed[x]) if x in closed else hollow.signature(x) for x in (*others, *all_layers)]
        key = type(decoder).forward, getattr(decoder.config, "num_hidden_layers", None), *parts
        if key not in self._trials:
            self._trials[key] = mixing.findings(decoder, all_layers, Request(decoder))
        return self._trials[key]

    def graphs_on(self, device: torch.device) -> Graphs:
        if device not in self._graphs:
            self._graphs[device] = Graphs(device)
        return self._graphs[device]

    def undo(self, decoder: Any) -> None:
        self._graphs = {}


def _has_attention(layer: Module) -> bool:
    return any(map(is_attention, _modules.children(layer).values())) or any(map(is_attention, _modules.within(layer)))


class _Route:
    """One module on the way from a decoder to the modules that take its masks."""

    def __init__(self, module: Module) -> None:
        self.code = None if isinstance(module, ModuleList) else Code(type(module))
        self.is_end, self.count = _takes_a_mask(module), len(_modules.children(module))
        self.onward = {} if self.is_end else _routes(module)


def _takes_a_mask(module: Module) -> bool:
    return is_attention(module) or mixers.patch_of(module) is not None


def _routes(module: Module) -> dict[str, _Route]:
    children = [(name, _modules.unwrapped(x)) for name, x in module.named_children()]
    return {name: _Route(x) for name, x in children if any(map(_takes_a_mask, x.modules()))}


def _why_not_along(module: Module, routes: dict[str, _Route]) -> str | None:
    for name, route in routes.items():
        child = _modules.children(module).get(name)
        inner = None if child is None else _modules.unwrapped(child)
        if child is None or inner is None or (route.code is not None and route.code.changed(inner)):
            return "a layer or an attention module has been replaced"
        if route.is_end and not isinstance(forwards.outermost(inner), AttentionPatch | mixers.MixerPatch):
            return "an attention module has been replaced"
        if route.code is None and len(_modules.children(inner)) > route.count:
            return "it has gained layers"
        if _hooks.has_foreign_hooks(child, keywords_only=True) or _hooks.has_foreign_hooks(inner, keywords_only=True):
            return "a hook watches its mask"
        if route.onward and (obstacle := _why_not_along(inner, route.onward)):
            return obstacle
    return None


def _tokens_of_a_bare_batch(kwargs: dict[str, Any]) -> Tensor | None:
    """Return `input_ids`, if the call has no mask, positions, embeddings or cache."""
    tokens, described = kwargs.get("input_ids"), ("attention_mask", "position_ids", "inputs_embeds")
    if type(tokens) is not Tensor or tokens.dim() != 2 or any(kwargs.get(x) is not None for x in described):
        return None
    return None if _transformers.passes_cache(kwargs) else tokens


def _with_router_logits_unpacked(output: Any, layout: Layout) -> Any:
    """Unpack the router logits. An auxiliary loss expects a row for every position, and masks the padding itself."""

    def unpacked(x: Any) -> Any:
        if isinstance(x, Tensor) and x.shape[:-1] == (layout.size,):
            return layout.unpack(x[None]).flatten(0, 1)
        return layout.unpack(x) if isinstance(x, Tensor) and x.shape[:-1] == (1, layout.size) else x

    if isinstance(output, tuple):
        return tuple(tuple(map(unpacked, x)) if isinstance(x, tuple) else x for x in output)
    if output.get("router_logits"):
        output["router_logits"] = tuple(map(unpacked, output["router_logits"]))
    return output


def register() -> None:
    """Register our attention and mask functions with transformers.

    This runs on each call, since a patched model may have been unpickled in a process that never called `patch`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention.attention_function)
    for name in NAME, NAME_FOR_FLASH:
        AttentionMaskInterface.register(name, masks.mask_function)


def drop_graphs(model: Module) -> None:
    """Free the model's graphs. Its layers are captured again later."""
    for module in model.modules():
        if (patch := forwards.find(module, DecoderPatch)) is not None:
            patch.undo(module)


def is_decoder(module: Module) -> bool:
    makes_masks = any(name.endswith("causal_mask") for name in closures.names_in(type(module).forward))
    return makes_masks and any(isinstance(child, ModuleList) for child in module.children())


def _probe(decoder: Any, request: Request) -> DecoderPatch:
    trials.require_own_forward(decoder)
    attentions = [attention.require_usual_formula(x) for x in decoder.modules() if is_attention(x)]
    if not attentions:
        raise Unsuited("its layers do not use transformers' attention interface")
    if _transformers.IMPLEMENTATION in closures.names_in(type(decoder).forward):
        raise Unsuited("it treats each attention implementation in its own way")
    patch = DecoderPatch(decoder, attentions, mask_trial.findings(decoder, layers.of(decoder), request))
    for inner in attentions:
        inner.activity = patch.activity
    return patch


def _require_token_by_token(decoder: Module, patch: DecoderPatch, request: Request) -> None:
    if obstacle := patch.why_mixers_are_unknown(decoder):
        raise Unsuited(obstacle)
    if obstacle := request.once(decoder, partial(mixing.findings, decoder, layers.of(decoder), request)).obstacle:
        raise Unsuited(obstacle)


def _probe_unpad(decoder: Module, patch: DecoderPatch, request: Request) -> str:
    holders = [x for x in request.holders_of(decoder) if forwards.find(x, ClassifierPatch) is None]
    if any(word in kind.__name__ for x in holders for kind in type(x).__mro__ for word in _POOLING):
        raise Unsuited("the model may read its result at a padded position")
    _require_token_by_token(decoder, patch, request)
    patch.always_unpads = request.unpad == "always"
    for holder in holders if patch.always_unpads else ():
        readers.announce_labels(holder)
    return "real tokens only"


def _probe_graphs(decoder: Module, patch: DecoderPatch, request: Request) -> str:
    _require_token_by_token(decoder, patch, request)
    return "CUDA graphs"


def _probe_sharing(decoder: Module, patch: DecoderPatch, request: Request) -> str:
    _require_token_by_token(decoder, patch, request)
    return "common prefixes once"


RULE = Rule("attention", is_decoder, _probe)
UNPAD = feature("unpad", is_decoder, DecoderPatch, _probe_unpad)
SHARING = feature(sharing.PART, is_decoder, DecoderPatch, _probe_sharing, dormant=True)
SAMPLING = feature(SAMPLE, is_decoder, DecoderPatch, lambda *_: SAMPLE, keyword="attention", dormant=True)
GRAPHS = feature("graphs", is_decoder, DecoderPatch, _probe_graphs, dormant=True)
