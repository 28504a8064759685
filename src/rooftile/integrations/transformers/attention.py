"""The patch for an attention module.

If the module's formula is one that the engine knows, the engine runs it. Otherwise the module runs its own code. Either
way, q, k and v go to our kernel if the mask is our `Mask`, and to the model's own attention function if it is not.
"""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.checkpointing import replay
from rooftile.integrations.compat import _hooks, _modules, _origins, _transformers
from rooftile.integrations.transformers import attention_forms, closures, flash, forwards, lora, norm, trials
from rooftile.integrations.transformers.assumptions import Assumptions, Code
from rooftile.integrations.transformers.attention_forms import MASK, PASSED_ON, SHARED, TABLES, AttentionForm
from rooftile.integrations.transformers.calls import Signature
from rooftile.integrations.transformers.config_view import NAME, NAME_FOR_FLASH, ConfigView, with_config
from rooftile.integrations.transformers.masks import Mask
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited, feature
from rooftile.layer.engine import Context, run_attention
from rooftile.layer.spec import Attention
from rooftile.ops import dispatch
from rooftile.ops.attention import op, reference, vendor
from rooftile.ops.attention.launches import Scoring
from rooftile.runtime.checks import is_dtensor
from rooftile.sampling.cache import CannotSample

_EAGER = "eager_attention_forward"
# The implementations that ours replaces beside FlashAttention, and where transformers' own functions for them live.
_HOMES = {"eager": None, "sdpa": "sdpa_attention", "flex_attention": "flex_attention"}
# The arguments that the engine uses or passes on.
_TAKEN = {TABLES, SHARED, *PASSED_ON}
# The keywords that our attention honours, or that a mask makes needless.
_KNOWN = {
    "dropout",
    "scaling",
    "softcap",
    "s_aux",
    "sliding_window",
    "is_causal",
    "output_attentions",
    "kernel_options",
}


class AttentionPatch(forwards.Patch):
    """Runs an attention module. If attention is to run our kernel, the decoder's patch shares its `activity`."""

    dormant = True
    missing = "it does not use transformers' attention interface, or has another forward than its class's"

    def __init__(self, attention: Module, eager: Any) -> None:
        super().__init__()
        self.code, self.eager, self.signature = Code(type(attention)), eager, Signature(attention)
        #: Whether the model's eager attention applies a softcap, and sinks. transformers' SDPA applies neither.
        self.caps, self.has_sinks = "softcap" in _keywords(eager), "sinks" in closures.names_in(eager)
        others = eager, interface()["sdpa"], interface()["flex_attention"]
        self.unknown = sorted(set().union(*map(_keywords, others)) - _KNOWN)
        #: The module's formula, which the "rope" part finds. Without one, the engine does not run the module.
        self.form: AttentionForm | None = None
        # Only a cache needs `layer_idx`. Checking it would make `torch.compile` compile each layer separately.
        ignored = *_modules.children(attention), _transformers.IMPLEMENTATION, "layer_idx"
        self.assumptions = Assumptions(attention, ignoring=ignored)

    def forward(self, attention: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.form is not None and forwards.in_use(attention):
            arguments = self.signature.bind(args, kwargs)
            hidden = arguments[self.signature.names[0]]
            spec, context = self.read(attention, hidden), self.context(arguments)
            if not isinstance(spec, str) and not isinstance(context, str):
                return self._run(attention, spec, context, arguments, hidden)
            self.features["rope"].fell_back(spec if isinstance(spec, str) else str(context), expected=context == _CACHE)
        if not any(isinstance(x, Mask) for x in (*args, kwargs.get(MASK))):
            return self.original(attention)(*args, **kwargs)
        return with_our_interfaces(self, attention, None, args, kwargs)

    def read(self, attention: Any, like: Any) -> Attention | str:
        """Return the module's current spec for hidden states like these, or the reason why it has none."""
        form = self.form
        if form is None or type(like) is not Tensor or like.dim() != 3:
            return "its hidden states are not a plain (batch, length, channels)"
        if broken := self.assumptions.broken(attention):
            return broken
        if _hooks.has_global_hooks() or any(_hooks.has_hooks(x) for x in self.code.modules):
            return "a hook watches its RoPE function"
        children, layers = _modules.children(attention), lora.read(attention, (*form.qkv, form.output), like)
        norms = tuple([norm.read(children[name], like) for name in form.norms])
        # The engine may call the children in another order than the module does.
        if any(isinstance(x, Module) and _hooks.has_foreign_hooks(x) for x in (*layers, *norms)):
            return "a hook watches one of its projections or norms"
        return Attention(
            layers[:-1], layers[-1], form.widths, form.channels, norms, form.norm_input, form.gated, form.shares
        )

    def context(self, arguments: dict[str, Any]) -> Context | str:
        """Return a `Context` with RoPE's tables from a call's arguments, or say why the module's own code must run."""
        assert self.form is not None
        for name in *self.signature.names[1:], *self.signature.looked_up:
            if name not in _TAKEN and arguments.get(name) is not self.signature.defaults.get(name):
                return _CACHE if hasattr(arguments.get(name), "get_seq_length") else f"it is given {name}"
        tables, hidden = arguments[TABLES], arguments[self.signature.names[0]]
        shared = self.form.shares and _shared(self.form, arguments[SHARED])
        if tables is None:
            return Context(shared=shared) if 0 in self.form.rotations else "it is given no RoPE tables"
        if not isinstance(tables, tuple) or len(tables) != 2 or not all(type(x) is Tensor for x in tables):
            return "its RoPE tables are not a pair of plain tensors"
        cos, sin = tables
        fits = cos.dim() == 3 and cos.shape == sin.shape and cos.shape[:2] in [(1, hidden.shape[1]), hidden.shape[:2]]
        if not fits or cos.shape[2] not in self.form.rotations or cos.device != hidden.device:
            return "its RoPE tables have another shape or device than those that were tried"
        rotation = self.form.rotations[cos.shape[2]]
        return Context(shared=shared) if rotation is None else Context(cos, sin, rotation, shared=shared)

    def options(self, attention: Any, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return what the module would pass to its attention function after q, k and v."""
        assert self.form is not None
        values = {**arguments, "sinks": getattr(attention, "sinks", None)} if self.has_sinks else arguments
        return self.form.calls[int(attention.training)].filled(values, self.signature.extras(arguments))

    def _run(self, attention: Any, spec: Attention, context: Context, arguments: dict[str, Any], hidden: Tensor) -> Any:
        (args, options), weights = self.options(attention, arguments), []
        own = interface().get_interface(_implementation(attention), self.eager)
        function = attention_function if isinstance(arguments[MASK], Mask) else own

        def core(q: Tensor, k: Tensor, v: Tensor) -> Any:
            output, found = function(attention, q, k, v, *args, **options)
            weights.append(found)
            return output

        self.note_rotation(context)
        context = Context(context.cos, context.sin, context.rotation, core, shared=context.shared)
        return run_attention(spec, context, hidden), weights[0]

    def note_rotation(self, context: Context) -> None:
        if context.rotation is not None:
            self.features["rope"].ran("rope")

    def why_not(
        self, attention: Any, channels: int, like: Tensor, mask: Mask | None, options: dict[str, Any]
    ) -> str | None:
        """Say why our kernel would not equal the model's own attention with these options, or return None."""
        if options.get("dropout"):
            return "it has dropout"
        causal = attention.__dict__.get("is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        is_flash = flash.is_flash(implementation := _implementation(attention))
        if not causal and (is_flash or (mask is not None and mask.unmasked)):
            return "with no mask it is not causal"
        if is_flash and (obstacle := flash.why_not(attention, like, mask, options, implementation)):
            return obstacle
        for name in self.unknown:
            if options.get(name) is not None:
                return f"it is given {name}"
        capped, sinks = options.get("softcap") is not None, options.get("s_aux")
        if capped or sinks is not None or self.has_sinks:
            if implementation == "sdpa" and (capped or sinks is not None):
                return "sdpa leaves its softcap or its sinks out"
            if implementation == "eager" and (capped > self.caps or (sinks is not None) != self.has_sinks):
                return "its eager attention takes other options than it is given"
        if is_dtensor(like) or is_dtensor(sinks):
            return "its heads are sharded"
        if channels > op.MAX_CHANNELS:
            return "its heads have too many channels"
        if not like.is_cpu and dispatch.select("attention", like) == "torch":
            return "our kernels do not run on these tensors"
        return None


_CACHE = "it fills a cache: pass use_cache=False"


def _shared(form: AttentionForm, mapping: Any) -> Any:
    """Return the shared keys and values that a layer reads, or a function that stores its own for later layers."""
    if form.shares == "reads":
        return tuple(mapping[form.shared_as])
    pending = [mapping]

    def leave(k: Tensor, v: Tensor) -> None:
        # The keys and values are stored only once, and not again when the layer is recomputed in backward.
        if pending:
            pending.pop()[form.shared_as] = k, v

    return leave


def scoring(options: dict[str, Any], channels: int) -> tuple[float, float | None, Tensor | None]:
    """Return the scale, the softcap and the sinks among an attention function's options."""
    scale, softcap = options.get("scaling"), options.get("softcap")
    return channels**-0.5 if scale is None else float(scale), softcap and float(softcap), options.get("s_aux")


def attention_function(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Mask, **options: Any) -> Any:
    """Compute attention for transformers' interface. Return (batch, length, heads, channels), and no weights."""
    patch, layout, sinks = forwards.find(module, AttentionPatch), attention_mask.layout, options.get("s_aux")
    assert patch is not None
    obstacle = patch.why_not(module, max(q.shape[3], v.shape[3]), q, attention_mask, options)
    obstacle = attention_mask.foreign or obstacle
    if q.shape[2] != k.shape[2] or (sinks is not None and sinks.shape != q.shape[1:2]):
        obstacle = "its keys have another length than its queries, or its heads are sharded"
    if (cache := attention_mask.cache) is not None:
        if obstacle is not None:
            raise CannotSample(f"attention is not ours to run: {obstacle}")
        scale, softcap, _ = scoring(options, q.shape[3])
        return cache.attend(attention_mask.window, Scoring(scale, softcap), sinks, q, k, v).contiguous(), None
    if attention_mask.plain and (obstacle or (replay.leaves_attention_to_pytorch(q) and vendor.may_run(q, k))):
        with nullcontext() if options.get("dropout") else replay.attention_kept():
            return interface()["sdpa"](module, q, k, v, None, **options)
    if obstacle is not None:
        patch.activity.fell_back(obstacle, expected=bool(attention_mask.foreign))
        own = interface().get_interface(_implementation(module), patch.eager)
        mask = mask.to(q.device) if isinstance(mask := attention_mask.own(), Tensor) else mask
        if not layout.size:
            return own(module, q, k, v, mask, **options)
        padded = [layout.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v)]
        if isinstance(positions := options.get("position_ids"), Tensor):
            options["position_ids"] = layout.unpack(positions)
        return layout.pack(own(module, *padded, mask, **options)[0]), None
    patch.activity.ran("attention")
    scale, softcap, _ = scoring(options, q.shape[3])
    with replay.attention_kept():
        output = op.attend(op.checked_heads(q, k, v), sinks, attention_mask.reach_on(q.device), scale, softcap)
    return output.transpose(1, 2).contiguous(), None


def _implementation(attention: Any) -> Any:
    config = attention.config
    return getattr(config.own if isinstance(config, ConfigView) else config, _transformers.IMPLEMENTATION)


def making(config: Any, make_mask: Any) -> ConfigView:
    """Return a view of the config under which `make_mask` makes the masks."""
    name = NAME_FOR_FLASH if flash.is_flash(getattr(config, _transformers.IMPLEMENTATION)) else NAME
    return ConfigView(config, make_mask=make_mask, **{_transformers.IMPLEMENTATION: name})


def with_our_interfaces(patch: forwards.Patch, module: Any, make_mask: Any, args: Any, kwargs: Any) -> Any:
    """Run the module's own code under a config that names our attention function and our mask function."""
    view = (
        ConfigView(module.config, **{_transformers.IMPLEMENTATION: NAME})
        if make_mask is None
        else making(module.config, make_mask)
    )
    if not torch.compiler.is_compiling():
        return patch.original(with_config(module, view))(*args, **kwargs)
    # The compiler cannot trace `with_config`, so the config is swapped. These assignments are only traced, and no
    # compiled call makes them.
    module.config = view
    try:
        return patch.original(module)(*args, **kwargs)
    finally:
        module.config = view.own


def interface() -> Any:
    """Return transformers' attention interface. It is imported late, since rooftile does not need transformers."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


def why_replaced(config: Any) -> str | None:
    """Say why we cannot replace the config's attention: it is an unknown implementation, or has been overridden."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name = getattr(config, _transformers.IMPLEMENTATION)
    if name not in _HOMES and not flash.is_flash(name):
        return f"it runs {name}. Load it with attn_implementation='sdpa'"
    replaced = ALL_MASK_ATTENTION_FUNCTIONS[name].__module__ != _transformers.MASKS_MODULE
    if name != "eager":
        home = f"transformers.integrations.{_HOMES.get(name, 'flash_attention')}"
        replaced |= _origins.home(interface()[name]) != home
    if replaced or not inspect.isbuiltin(F.scaled_dot_product_attention):
        return f"something has replaced {name}, as context parallelism does"
    return None


def _keywords(function: Any) -> set[str]:
    """Return the keywords that an attention function takes after its module, q, k, v and mask."""
    parameters = list(inspect.signature(function).parameters.values())[5:]
    return {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} | closures.keys_in(function)


def is_attention(module: Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in closures.names_in(type(module).forward)


def require_usual_formula(attention: Any) -> AttentionPatch:
    """Return the module's patch, if the eager attention of its file is what our kernel computes."""
    patch = forwards.find(attention, AttentionPatch)
    if patch is None:
        raise Unsuited(f"its attention has another forward than its class's, or no {_EAGER}")
    q, k, v = trials.sample(3, 1, 2, 5, 8)
    sinks, options = trials.sample(2) if patch.has_sinks else None, {"softcap": 2.0} if patch.caps else {}
    replica = trials.replica(attention, {} if sinks is None else {"sinks": sinks})
    replica.num_key_value_groups = 1
    causal = torch.full((1, 1, 5, 5), -torch.inf, dtype=torch.float32, device="cpu").triu(1)
    found, _ = trials.run(patch.eager, replica, q, k, v, causal, scaling=0.3, dropout=0.0, **options)
    expected = trials.run(reference.attention, q, k, v, scale=0.3, sinks=sinks, **options)
    if not trials.agrees(found, expected.transpose(1, 2)):
        raise Unsuited("its eager attention differs from ours")
    return patch


def _probe(attention: Module, request: Request) -> AttentionPatch | None:
    eager = closures.globals_of(type(attention).forward).get(_EAGER)
    usual = eager is not None and hasattr(attention, "config") and forwards.beneath_patches(attention) is None
    return AttentionPatch(attention, eager) if usual else None


def _rotates(module: Module) -> bool:
    return any(name.startswith("apply") and "rotary" in name for name in closures.names_in(type(module).forward))


def _probe_rope(attention: Module, patch: AttentionPatch, request: Request) -> str:
    functions = closures.globals_of(type(attention).forward)
    if any(_origins.home(functions.get(name)).startswith("liger_kernel.") for name in patch.code.names):
        raise Unsuited("Liger-Kernel already runs it")
    patch.form = attention_forms.form_of(attention, request)
    return "rope" if any(patch.form.rotations.values()) else ""


RULE = Rule("attention", is_attention, _probe, keyword="any", optional=True)
ROPE = feature("rope", _rotates, AttentionPatch, _probe_rope)
