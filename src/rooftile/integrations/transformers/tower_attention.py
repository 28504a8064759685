"""The patch for a vision tower's attention over images or windows that lie end to end, as in Qwen's and GLM's.

Without FlashAttention, such a module syncs with the GPU and then attends to each image or window separately. If its
implementation's name contains "flash", it passes them all in one call, which our kernel takes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _transformers
from rooftile.integrations.transformers import attention, closures, forwards, hollow, trials
from rooftile.integrations.transformers.assumptions import Code
from rooftile.integrations.transformers.calls import DOCUMENT_KEYWORDS, Signature, parameter_names
from rooftile.integrations.transformers.config_view import ConfigView, with_config
from rooftile.integrations.transformers.rule import Request, Rule, Unsuited
from rooftile.ops import dispatch
from rooftile.ops.attention import op

_NAME = "rooftile_flash"
_BOUNDS = 0, 2, 7


class TowerAttentionPatch(forwards.Patch):
    note, dormant = "attention", True

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.signature, self.code = Signature(module), Code(type(module))

    def obstacle(self, module: Any) -> str | None:
        return "its code has changed" if self.code.changed(module) else attention.why_replaced(module.config)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.signature.bind(args, kwargs)
        hidden, bounds = arguments[self.signature.names[0]], arguments["cu_seqlens"]
        # For a single image or window, PyTorch's attention is faster.
        suits = not torch.compiler.is_compiling() and type(hidden) is Tensor and bounds is not None and len(bounds) > 2
        suits = suits and getattr(module.config, _transformers.IMPLEMENTATION) in ("eager", "sdpa")
        if not suits or dispatch.is_declined("attention", hidden) or not self.applies(module):
            return self.original(module)(*args, **kwargs)
        self.activity.ran("attention")
        # These keywords describe the text's documents, and the module is about to pass its own.
        kwargs = {name: x for name, x in kwargs.items() if name not in DOCUMENT_KEYWORDS}
        if "max_seqlen" in arguments and len(args) <= self.signature.names.index("max_seqlen"):
            # Our kernel does not need `max_seqlen`, and the module would sync with the GPU to compute it.
            kwargs["max_seqlen"] = len(hidden)
        return self.original(with_config(module, _our_view(module.config)))(*args, **kwargs)


def _our_view(config: Any) -> ConfigView:
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)
    return ConfigView(config, **{_transformers.IMPLEMENTATION: _NAME})


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, **options: Any) -> Any:
    bounds, scale, causal = options["cu_seq_lens_q"].to(q.device), options.get("scaling"), options["is_causal"]
    if not options.get("dropout"):
        return op.attention(q, k, v, causal=causal, scale=scale, cu_seqlens=bounds).transpose(1, 2), None
    pieces = zip(*[x.split(bounds.diff().tolist(), 2) for x in (q, k, v)], strict=True)
    each = partial(F.scaled_dot_product_attention, dropout_p=options["dropout"], is_causal=causal, scale=scale)
    return torch.cat([each(*x, enable_gqa=True) for x in pieces], 2).transpose(1, 2), None


def _match(module: Module) -> bool:
    forward = type(module).forward
    takes_pieces = attention.is_attention(module) and "cu_seqlens" in parameter_names(forward)
    return takes_pieces and "is_flash_attention_requested" in closures.names_in(forward)


def _probe(module: Any, request: Request) -> TowerAttentionPatch:
    trials.require_own_forward(module)
    width = next((x.in_features for x in module.children() if hasattr(x, "in_features")), 0)
    channels = getattr(module, "head_dim", None) or width // getattr(module, "num_heads", 1)
    if not 0 < channels <= op.MAX_CHANNELS:
        raise Unsuited("it does not have the usual projections")
    copy, hidden = hollow.copies(module, request, _attend)[module].eval(), trials.sample(_BOUNDS[-1], width).double()
    tables = tuple(trials.sample(2, _BOUNDS[-1], channels).double())
    bounds, found = torch.tensor(_BOUNDS, dtype=torch.int32, device="cpu"), []
    for config in ConfigView(module.config, **{_transformers.IMPLEMENTATION: "eager"}), _our_view(module.config):
        copy.config = config
        output = trials.run(copy.forward, hidden, cu_seqlens=bounds, position_embeddings=tables)
        found.append(output if isinstance(output, Tensor) else output[0] if output[1:] == (None,) else None)
    if found[0] is None or not trials.agrees(found[1], found[0]):
        raise Unsuited("its eager attention differs from ours")
    return TowerAttentionPatch(module)


RULE = Rule("attention", _match, _probe, optional=True)
