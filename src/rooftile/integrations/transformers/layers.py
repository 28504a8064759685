"""The patch for a layer. On each call it reads the layer into a `LayerSpec`, and hands that to the engine.

If the engine does not support the layer's wiring, the layer runs its own code, in which each module has its own patch.
In either case this patch packs the layer's tokens and checkpoints it.
"""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from rooftile.integrations.compat import _hooks, _modules, _torch, _transformers
from rooftile.integrations.transformers import (
    activations,
    attention,
    calls,
    checkpointing,
    forwards,
    lora,
    mixers,
    mixing,
    mlp,
    norm,
    readers,
    wiring,
)
from rooftile.integrations.transformers.assumptions import Assumptions
from rooftile.integrations.transformers.attention import AttentionPatch
from rooftile.integrations.transformers.attention_forms import MASK, SHARED
from rooftile.integrations.transformers.calls import CALL, Signature
from rooftile.integrations.transformers.masks import Mask
from rooftile.integrations.transformers.planning import Load
from rooftile.integrations.transformers.report import Work
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited, feature
from rooftile.integrations.transformers.wiring import INPUT, BranchWiring, Wiring
from rooftile.layer import graphs, step
from rooftile.layer.engine import Context, run_layer
from rooftile.layer.keeping import Outcome
from rooftile.layer.recurrent.mixers import Mixer
from rooftile.layer.spec import Attention, Branch, Dropout, Injection, LayerSpec, Norm, attends, is_closed
from rooftile.ops.attention.launches import Scoring
from rooftile.runtime import library

_UNNAMED = "an argument"


class LayerPatch(checkpointing.Checkpointing):
    dormant = True

    def __init__(self, layer: Module, request: Request) -> None:
        super().__init__(request.checkpoint)
        self.signature = Signature(layer)
        self.assumptions = Assumptions(layer, ignoring=[*_modules.children(layer), *_transformers.CHECKPOINTING])
        #: The keywords that any forward within the layer names. Other keywords only pass through.
        self.keywords_read = {name for x in layer.modules() for name in calls.parameter_names(type(x).forward)}
        self.keywords_read.add(_UNNAMED)
        #: The layer's wiring, which the "layer" part finds. Without it, the engine does not run the layer.
        self.wiring: Wiring | None = None
        self.injects = wiring.has_injection(layer)
        #: The report's count of tokens, which the first layer of the language model keeps.
        self.work: Work | None = None
        #: The name of the layer's recurrent mixer, if that is patched and the layer passes it the mask untouched.
        self.mixer: str | None = None

    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := kwargs.pop(CALL, None)) is not None and self.mixer is not None:
            kwargs[MASK] = call.recurrent_mask(kwargs[MASK])
        if not forwards.in_use(layer) or not args or not isinstance(args[0], Tensor):
            return self.original(layer)(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._in_its_layout(layer, args, kwargs)
        if self.level not in (None, "auto") and torch.is_grad_enabled():
            return self._outside_the_compiler(layer, args, kwargs)
        # The compiler traces transformers' own checkpointing.
        spec = "" if checkpointing.is_asked_of(layer) else self.read(layer, args[0])
        bound = self._bound(layer, spec, args, kwargs)
        return self.original(layer)(*args, **kwargs) if bound is None else run_layer(*bound, args[0])

    @_torch.never_compiled
    def _outside_the_compiler(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._in_its_layout(layer, args, kwargs)

    def _in_its_layout(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mask = next((x for x in (kwargs.get(MASK), *args[1:], *kwargs.values()) if isinstance(x, Mask)), None)
        call = None if mask is None else mask.call
        layout = None if call is None else call.packed
        if self.work is not None and not library.is_in_backward() and (mask is None or mask.cache is None):
            tokens = args[0].shape[:-1].numel()
            given = (call is not None and call.model_call.tokens_given) or tokens
            self.work.add(given, tokens if layout is None else layout.tokens)
        if call is None or layout is None:
            return self._run(layer, call, args, kwargs)
        arrives_packed = call.chained and layer is not _modules.unwrapped(call.layers[0])
        if not arrives_packed and (obstacle := self._why_not_packed(layout.shape, args, kwargs)):
            call.patch.features.get("unpad", self.activity).fell_back(obstacle)
            call.unchain()
            return self._run(layer, None, args, kwargs)

        def packed(name: str, x: Any) -> Any:
            if name in mixing.TABLES and x is not None:
                return call.table(x) if isinstance(x, Tensor) else tuple(map(call.table, x))
            return x._replace(layout=layout) if isinstance(x, Mask) else x

        args = args[0] if arrives_packed else layout.pack(args[0]), *itertools.starmap(packed, self._named(args))
        output = self._run(layer, call, args, {name: packed(name, x) for name, x in kwargs.items()})
        if call.chained and layer is not _modules.unwrapped(call.layers[-1]):
            return output
        return layout.unpack(output) if isinstance(output, Tensor) else (layout.unpack(output[0]), *output[1:])

    def _why_not_packed(self, shape: tuple[int, int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if type(args[0]) is not Tensor or args[0].shape[:-1] != shape:
            return "its hidden states are not a plain (batch, length, channels)"
        for name, x in [*self._named(args), *kwargs.items()]:
            if name in mixing.TABLES and x is not None:
                if not all(_is_table(table, shape, name) for table in (x if isinstance(x, tuple) else [x])):
                    return f"its {name} have an unknown shape"
            elif name != SHARED and name in self.keywords_read and not isinstance(x, Mask | int | float | None):
                return f"each layer takes {name}"
        return None

    def _named(self, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
        """Name the positional arguments after the hidden states."""
        names = itertools.chain(self.signature.names[1:], itertools.repeat(_UNNAMED))
        return list(zip(names, args[1:], strict=False))

    def _run(self, layer: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, asked = args[0], self.level_for(layer, args, kwargs)
        if asked is None and checkpointing.is_asked_of(layer):
            return self.original(layer)(*args, **kwargs)
        known = None if call is None else call.closed.get(layer)
        if known is not None and (_hooks.has_hooks(layer, recorders=False) or not is_like(hidden, call.like)):
            known = None
        bound = self._bound(layer, known or self.read(layer, hidden), args, kwargs)
        runs_closed = known is not None and bound is not None and not callable(bound[0].mixer.body)
        level = self.chosen(layer, asked, partial(_load, hidden, call, runs_closed))
        if bound is None:
            return self.run_checkpointed(layer, level, self.original(layer), args, kwargs)
        spec, context = bound
        if runs_closed and call.graphs is not None and not self.is_measured(layer, level):
            outcome = call.graphs.run(spec, context, hidden, level)
            if isinstance(outcome, Outcome):
                call.patch.features["graphs"].ran("CUDA graphs")
                return self.noted(outcome)
            if outcome is not None:
                call.patch.features["graphs"].fell_back(outcome, expected=True)
        if asked == "auto" and not hidden.is_cpu and library.autocast_dtype(hidden).itemsize > 2:
            # In fp32, PyTorch's attention may hold all its scores, which no plan allows for.
            context = context._replace(plain=False)
        if runs_closed and call.wanted is not None and layer is call.layers[-1]:
            context = context._replace(wanted=call.wanted)
        if (running := step.current()) is not None:
            spec = running.lend(spec, hidden, level)
        return self.run_checkpointed(layer, level, partial(run_layer, spec, context), args[:1], {})

    def read(self, layer: Any, like: Tensor) -> LayerSpec | str:
        """Return the layer's current spec for hidden states like these, or a string if it has none.

        A child that we cannot describe goes into the spec as a module, for the engine to call.
        """
        if self.wiring is None or type(like) is not Tensor:
            return "" if self.wiring is None else "its hidden states are not a plain tensor"
        if broken := self.assumptions.broken(layer):
            return broken
        children = _modules.children(layer)
        mixer = _read_branch(children, self.wiring[0], like, self.mixer is not None)
        other = _read_branch(children, self.wiring[1], like, False)
        injection = _read_injection(layer, children[self.wiring[1].body], like) if self.injects else None
        return LayerSpec(mixer, other, injection, _modules.buffers(layer).get(wiring.SCALE))

    def _bound(
        self, layer: Any, spec: LayerSpec | str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[LayerSpec, Context] | None:
        """Return the spec and the context for this call, or None if the engine cannot run it."""
        arguments = {} if isinstance(spec, str) else self.signature.bind(args, kwargs)
        for name in self.signature.looked_up:
            spec = f"it is given {name}" if arguments.get(name) is not None else spec
        if isinstance(spec, str) or self.wiring is None:
            for part in ("layer", "residual") if spec else ():
                self.features.get(part, self.activity).fell_back(str(spec), expected=part == "residual")
            return None
        children, extras, context = _modules.children(layer), self.signature.extras(arguments), Context()
        branches = []
        for branch, wired in zip(spec[:2], self.wiring, strict=True):
            module, body = children[wired.body], branch.body
            if isinstance(body, Attention):
                found = _with_our_kernel(module, body, *wired.call.filled({**arguments, INPUT: args[0]}, extras))
                body, context = found or (module, context)
            elif isinstance(body, Mixer):
                recurrent = _recurrent_context(module, *wired.call.filled({**arguments, INPUT: args[0]}, extras))
                body, context = (module, context) if recurrent is None else (body, recurrent)
            if body is module:
                body = partial(_call_branch, module, wired.call, {**arguments, self.signature.names[0]: None}, extras)
            branches.append(branch if body is branch.body else Branch(branch.before, body, *branch[2:]))
        spec = LayerSpec(branches[0], branches[1], spec.injection, spec.scale)
        self._note(spec)
        return spec, Context(*context[:-1], arguments[wiring.INJECTED]) if self.injects else context

    def _note(self, spec: LayerSpec) -> None:
        self.features["layer"].ran("engine")
        if (residual := self.features.get("residual")) is not None:
            if isinstance(following := spec.feed_forward.before, Norm):
                residual.ran(f"add_{following.op}")
            else:
                residual.fell_back("the norm after its first branch has a hook, or has been replaced")


def _load(hidden: Tensor, call: Any, runs_closed: bool, layers: list[Module]) -> Load:
    tokens, width, like = hidden.shape[:-1].numel(), hidden.shape[-1], hidden.new_empty(0, 0, 0)
    layout = call and call.packed
    padded, length = (tokens, hidden.shape[-2]) if layout is None else (math.prod(layout.shape), layout.shape[1])
    head = call.model_call if call else readers.current_call()
    # A recurrent mixer's memory is measured, and so is that of every layer in a model that starts with one.
    counted = runs_closed and attends(call.closed.get(call.layers[0]))
    specs = {layer: spec for layer, spec in call.closed.items() if attends(spec)} if counted else {}
    replayed = bool(call and call.graphs)
    return Load(layers, specs, like, width, tokens, length, padded, head.head_tokens or padded, head.is_fused, replayed)


def _read_branch(children: dict[str, Any], wired: BranchWiring, like: Tensor, is_recurrent: bool) -> Branch:
    before, body = None if wired.before is None else norm.read(children[wired.before], like), children[wired.body]
    patch = forwards.outermost(body)
    is_hooked = _hooks.has_hooks(body, recorders=not isinstance(patch, AttentionPatch))
    # A module that we cannot read may return any dtype. The body's own patch then looks at what it really gets.
    if (before is None or isinstance(before, Norm)) and not is_hooked:
        found: Any = patch.read(body, like) if isinstance(patch, AttentionPatch | mlp.MlpPatch) else ""
        found = patch.read(body, like) if is_recurrent and isinstance(patch, mixers.MixerPatch) else found
        body = body if isinstance(found, str) else found
    steps = [_read_step(children[name], like) for name in wired.after]
    return Branch(before, body, tuple([x for x in steps if x is not None]), wired.scale)


def _read_injection(layer: Module, feed_forward: Module, like: Tensor) -> Injection:
    children, (_, activation, _, last) = _modules.children(layer), wiring.INJECTION
    gate, output = lora.read(layer, wiring.INJECTION[::2], like, under=feed_forward)
    return Injection(gate, activations.read(children[activation]), output, norm.read(children[last], like))


def _read_step(module: Any, like: Tensor) -> Any:
    if type(module) is torch.nn.Dropout and forwards.runs_own_forward(module):
        return Dropout(module.p) if module.p and module.training else None
    return norm.read(module, like)


def _with_our_kernel(module: Any, spec: Attention, args: Any, kwargs: Any) -> tuple[Attention, Context] | None:
    """Return the spec with its scale, softcap and sinks, and the call's context.

    Return None if the model's own attention function must run.
    """
    patch = forwards.find(module, AttentionPatch)
    assert patch is not None
    arguments = patch.signature.bind(args, kwargs)
    mask, hidden = arguments[MASK], arguments[patch.signature.names[0]]
    if not isinstance(mask, Mask) or not is_closed(spec) or isinstance(context := patch.context(arguments), str):
        return None
    _, options = patch.options(module, arguments)
    if mask.foreign or patch.why_not(module, spec.channels, hidden, mask, options):
        return None
    patch.note_rotation(context)
    if not mask.plain:
        patch.activity.ran("attention")
    scored = Attention(*spec[:8], *attention.scoring(options, spec.channels))
    keys: Any = mask.reach_on(hidden.device)
    if mask.cache is not None:
        keys = partial(mask.cache.attend, mask.window, Scoring(scored.scale, scored.softcap), scored.sinks)
    return scored, Context(context.cos, context.sin, context.rotation, keys, mask.plain, shared=context.shared)


def _recurrent_context(module: Module, args: Any, kwargs: Any) -> Context | None:
    patch = mixers.patch_of(module)
    return None if patch is None else patch.context(module, args, kwargs)


def _call_branch(module: Any, call: Any, arguments: dict[str, Any], extras: dict[str, Any], x: Tensor) -> Any:
    args, kwargs = call.filled({**arguments, INPUT: x}, extras)
    output = module(*args, **kwargs)
    output = output[0] if isinstance(output, tuple) else output
    # Llama 4's experts return their tokens flattened, and a trial cannot see the view that undoes that.
    return output if output.dim() == x.dim() else output.view(x.shape)


def is_like(x: Tensor, like: Tensor) -> bool:
    return type(x) is Tensor and x.dtype == like.dtype and x.device == like.device


def _is_table(x: Any, shape: tuple[int, ...], name: str) -> bool:
    dims = 2 if name == "position_ids" else 3
    return isinstance(x, Tensor) and x.dim() == dims and x.shape[0] in (1, shape[0]) and x.shape[1] == shape[1]


def of(decoder: Module) -> list[Module]:
    """Return the decoder's layers: the members of each `ModuleList` child in which some module has a `LayerPatch`."""
    lists = [x for x in _modules.children(decoder).values() if isinstance(x, ModuleList)]
    return [x for found in lists if any(forwards.find(_modules.unwrapped(x), LayerPatch) for x in found) for x in found]


def recurrent_mixer(layer: Module) -> Module | None:
    """Return the layer's recurrent mixer, if it can take a `Mask`."""
    layer = _modules.unwrapped(layer)
    patch = forwards.find(layer, LayerPatch)
    return None if patch is None or patch.mixer is None else _modules.children(layer).get(patch.mixer)


def asked_level(layer: Module) -> checkpointing.Asked | None:
    """Return the checkpointing level that `patch` or transformers was given for the layer."""
    patch = forwards.find(_modules.unwrapped(layer), LayerPatch)
    return (patch and patch.level) or ("inputs" if getattr(layer, "gradient_checkpointing", False) else None)


def are_host_bound(closed: dict[Module, LayerSpec], tokens: int, like: Tensor) -> bool:
    level = asked_level(next(iter(closed))) if closed and torch.is_grad_enabled() else None
    return graphs.are_host_bound(closed.values(), tokens, like, level)


def closed_specs(layers: list[Module], like: Tensor) -> dict[Module, LayerSpec]:
    """Return the specs of the closed layers, which the engine can run without calling any of their modules."""
    patches = [(layer, forwards.outermost(layer)) for layer in layers]
    specs = [(layer, patch.read(layer, like)) for layer, patch in patches if isinstance(patch, LayerPatch)]
    return {layer: spec for layer, spec in specs if not isinstance(spec, str) and is_closed(spec)}


def runs_our_attention(layer: Any, spec: LayerSpec, like: Tensor) -> bool:
    """Whether a closed layer would run our attention kernel, in a call with no unusual argument."""
    if not isinstance(spec.mixer.body, Attention):
        return False
    wired = forwards.find(layer, LayerPatch).wiring[0]  # type: ignore[union-attr, index]
    patch = forwards.find(module := _modules.children(layer)[wired.body], AttentionPatch)
    assert patch is not None
    _, options = patch.options(module, patch.signature.defaults)
    return patch.why_not(module, spec.mixer.body.channels, like, None, options) is None


def _match(module: Module) -> bool:
    return _transformers.is_layer(module) or type(module).__name__.endswith(("DecoderLayer", "Block"))


def _is_patched(module: Module) -> bool:
    """Whether the module itself has a `LayerPatch`.

    A wrapper exposes its layer's attributes, and so seems to have one.
    """
    return _modules.unwrapped(module) is module and forwards.find(module, LayerPatch) is not None


def _probe(layer: Module, request: Request) -> LayerPatch | None:
    holders = request.holders_of(layer)
    listed = any(isinstance(x, ModuleList) and layer in map(_modules.unwrapped, x) for x in holders)
    if not (_transformers.is_layer(layer) or listed) or any(
        _transformers.is_layer(x) for x in _modules.within(layer)[1:]
    ):
        return None
    patch = LayerPatch(layer, request)
    patch.work = request.work if layer is request.first_layer else None
    return patch


def _probe_wiring(layer: Module, patch: LayerPatch, request: Request) -> str:
    if patch.previous is not None:
        raise Unsuited("something else has replaced its forward")
    mixer, other = patch.wiring = wiring.wiring_of(layer, request)
    if (
        mixers.patch_of(_modules.children(layer)[mixer.body])
        and mixer.call.passes(MASK)
        and not other.call.passes(MASK)
    ):
        patch.mixer = mixer.body
    return "engine"


def _probe_residual(layer: Module, patch: LayerPatch, request: Request) -> str:
    name = None if patch.wiring is None else patch.wiring[1].before
    following = None if name is None else forwards.find(_modules.children(layer)[name], norm.NormPatch)
    if following is None or not following.adds:
        raise Unsuited("the engine does not run it, or none of its additions is followed by a patched norm")
    return f"add_{following.form.op}"


RULE = Rule("layer", _match, _probe, keyword="any", optional=True)
ENGINE = feature("layer", _is_patched, LayerPatch, _probe_wiring, keyword="any")
RESIDUAL = feature("residual", _is_patched, LayerPatch, _probe_residual, keyword="norm")
