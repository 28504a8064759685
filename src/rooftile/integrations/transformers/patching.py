"""`patch`, `unpatch` and the report."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.nn import Module

from rooftile.integrations.transformers import forwards, layers, residual, rotary
from rooftile.integrations.transformers.head import causal_lm_loss, has_head, patch_head


class Entry(NamedTuple):
    #: "head", "norm", "residual", "mlp" or "rope".
    part: str
    #: The module's name in the model, and its class's.
    name: str
    kind: str
    #: What it now runs, or why it was skipped.
    note: str


@dataclass(frozen=True)
class PatchReport:
    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = []
        for title, entries in ("patched", self.patched), ("skipped", self.skipped):
            for (part, kind, note), count in Counter((e.part, e.kind, e.note) for e in entries).items():
                lines.append(f"{title} {part:8}  {count} x {kind}: {note}")
        return "\n".join(lines if self.patched else ["rooftile has nothing for this model", *lines])

    __repr__ = __str__


def patch(
    model: Module,
    *,
    head: bool = True,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    skip_eval_logits: bool = False,
    recompute_activation: bool = False,
) -> PatchReport:
    """Put the fused head, norms, MLP activations and RoPE into this one model, for when it trains.

    In training, a call with labels then returns no logits, unless it passes `skip_logits=False`. Another `patch`
    replaces this one.

    Args:
        skip_eval_logits: Evaluation with labels returns no logits either. One call can pass `skip_logits=True`.
        recompute_activation: An MLP saves a third less for backward, which takes a little longer.
    """
    unpatch(model)
    parts: dict[str, tuple[bool, Any, Any]] = {
        "head": (head, has_head, partial(patch_head, skip_eval_logits=bool(skip_eval_logits))),
        "norm": (norm, layers.is_norm, layers.patch_norm),
        "residual": (norm, residual.is_layer, residual.patch_layer),
        "mlp": (mlp, layers.is_mlp, partial(layers.patch_mlp, recompute=bool(recompute_activation))),
        "rope": (rope, rotary.is_attention, partial(rotary.patch_attention, model)),
    }
    patched, skipped = [], []
    for part, (wanted, is_candidate, apply) in parts.items():
        candidates = [(name, module) for name, module in model.named_modules() if wanted and is_candidate(module)]
        if wanted and not candidates:
            skipped.append(Entry(part, "", type(model).__name__, "it has none"))
        for name, module in candidates:
            try:
                patched.append(Entry(part, name, type(module).__name__, apply(module)))
            except forwards.Unsuited as reason:
                skipped.append(Entry(part, name, type(module).__name__, str(reason)))
    return PatchReport(tuple(patched), tuple(skipped))


def unpatch(model: Module) -> None:
    """Undo `patch`. A model that has none is left as it is."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if forwards.installed(module):
            forwards.uninstall(module)
        vars(module).pop("rooftile_switch", None)
        if vars(module).get("_loss_function") is causal_lm_loss:
            del vars(module)["_loss_function"]
