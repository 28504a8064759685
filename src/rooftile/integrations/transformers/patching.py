"""`patch` and `unpatch`."""

import inspect
from typing import Any, Literal

from torch.nn import Module

from rooftile.integrations.compat import _hub
from rooftile.integrations.transformers import (
    activations,
    attention,
    checkpointing,
    classifiers,
    decoder,
    early_masks,
    expert_adapters,
    experts,
    forwards,
    fp8,
    generation,
    head,
    images,
    layers,
    lora,
    mixed_precision,
    mixers,
    mlp,
    norm,
    tower_attention,
    trials,
)
from rooftile.integrations.transformers.fp8 import requested
from rooftile.integrations.transformers.report import Entry, PatchReport
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops.fp8.scaling import Fp8Recipe
from rooftile.runtime import memory

__all__ = ["PatchReport", "patch", "unpatch"]

# A later rule's patch wraps an earlier one's, or builds on it. So modules come first, then layers, then decoders.
RULES: list[Rule[Any]] = [
    *(part.RULE for part in (fp8, head, norm, lora, mlp, experts, activations, expert_adapters)),
    *(attention.RULE, attention.ROPE, mixers.RULE, tower_attention.RULE),
    *(layers.RULE, layers.ENGINE, layers.RESIDUAL),
    classifiers.RULE,
    *(decoder.RULE, decoder.UNPAD, decoder.SHARING, decoder.GRAPHS, decoder.SAMPLING),
    *(early_masks.RULE, checkpointing.RULE, images.RULE),
]


def patch(
    model: Module,
    *,
    head: bool = True,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    attention: bool = True,
    unpad: bool | Literal["always"] = True,
    lora: bool = True,
    experts: bool = True,
    fp8: bool | str | Fp8Recipe = False,
    checkpoint: str | None = None,
    skip_eval_logits: bool = False,
    graphs: bool = True,
    memory_limit: int | str | None = None,
    share_prefixes: bool = True,
) -> PatchReport:
    """Put the fused head, norms, MLP activations, RoPE, attention, LoRA and experts into this one model.

    In training, a call with labels then returns no logits, unless it passes `skip_logits=False`. Another `patch`
    replaces this one. Generation runs the model's own code.

    Args:
        unpad: The layers skip a batch's padding where nobody can read it. With "always" they also do so when hidden
            states or logits are returned, which are then made of zeros at padded positions. It needs `attention`.
        lora: PEFT's LoRA layers in attention, MLPs and experts run fused, even those that are added later.
        fp8: In training, the layers' large linear layers run in FP8. It is True, "tensor", "row" or an `Fp8Recipe`.
        checkpoint: Saves memory, in place of transformers' checkpointing. "mlp" recomputes only what is cheap, "layers"
            keeps each layer's input and attention output, and "offload" keeps those on the host. "auto" chooses
            for each call and layer, and recomputes only what does not fit.
        skip_eval_logits: Evaluation with labels returns no logits either. One call can pass `skip_logits=True`.
        graphs: Layers that are so small that the GPU would wait for the host are replayed from CUDA graphs.
        memory_limit: The device memory that "auto" may fill, in bytes or as in "40GiB". It makes "auto" the default.
        share_prefixes: Rows that begin alike compute their common tokens once. It needs `attention`.
    """
    require_module(model)
    switches = {
        "head": head,
        "norm": norm,
        "mlp": mlp,
        "rope": rope,
        "attention": attention,
        "unpad": unpad,
        "lora": lora,
        "experts": experts,
    }
    automatic = {"graphs": graphs, "share_prefixes": share_prefixes}
    check_options(switches | automatic | {"skip_eval_logits": skip_eval_logits})
    recipe, level = requested(fp8, model), checkpointing.requested(checkpoint)
    limit = None if memory_limit is None else memory.as_bytes("memory_limit", memory_limit)
    level = "auto" if level is None and limit is not None else level
    unpatch(model)
    wanted = switches | {"fp8": recipe is not None, "checkpoint": level is not None}
    layer_parts = [x for name, x in wanted.items() if name not in ("head", "unpad")]
    wanted |= {"any": any(layer_parts)} | automatic
    rules = [rule for rule in RULES if wanted[rule.keyword or rule.part]]
    request = Request(model, bool(skip_eval_logits), recipe, level, unpad, limit)
    with mixed_precision.wrappers_lifted(model):
        return _apply(rules, request)


def unpatch(model: Module) -> None:
    """Undo `patch`. A model that is not patched is left as it is."""
    require_module(model)
    with mixed_precision.wrappers_lifted(model):
        for module in model.modules():
            forwards.uninstall(module)


def check_options(options: dict[str, Any]) -> None:
    """Raise if any of these is not a keyword of `patch`, or has a value that it does not take."""
    inspect.signature(patch).bind(None, **options)
    for name, value in options.items():
        if name == "checkpoint":
            checkpointing.requested(value)
        elif name == "memory_limit":
            memory.as_bytes(name, 1 if value is None else value)
        elif name == "fp8":
            requested(value, Module())
        elif value not in (True, False, *["always"] * (name == "unpad")):
            allowed = 'True, False or "always"' if name == "unpad" else "True or False"
            raise (ValueError if isinstance(value, str) else TypeError)(f"{name} must be {allowed}, got {value!r}")


def require_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _apply(rules: list[Rule[Any]], request: Request) -> PatchReport:
    patched, skipped, watched = [], [], []
    for rule in rules:
        candidates = [(name, module) for module, name in request.names.items() if rule.match(module)]
        for name, module in candidates:
            try:
                trials.require_no_liger(module)
                found = rule.probe(module, request)
            except Unsuited as reason:
                skipped.append(Entry(rule.part, name, type(module).__name__, str(reason)))
                continue
            if found is None:
                continue
            found.activity.part = rule.part
            from_hub = _hub.is_hub_forward(module, vars(module).get("forward"))
            rule.install(module, found)
            obstacle = found.obstacle(module)
            note = found.note if obstacle is None else f"not fused for now: {obstacle}"
            entry = Entry(rule.part, name, type(module).__name__, note + ", in place of the Hub's kernel" * from_hub)
            watched.append((entry, found.activity))
            if not found.dormant:
                patched.append(entry)
    for part in dict.fromkeys(rule.part for rule in rules if not rule.optional):
        if not any(entry.part == part for entry in (*patched, *skipped)):
            skipped.append(Entry(part, "", type(request.model).__name__, "it has none"))
    if watched:
        generation.watch(request.model)
    return PatchReport(tuple(patched), tuple(skipped), watched, request.work, request.planner.plan)
