"""Merging micro-batches on several ranks: agreeing on a plan, and keeping FSDP2's units in their usual order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import layers
from rooftile.runtime.checks import is_dtensor


class Ranks(NamedTuple):
    """The ranks that must decide alike. Each method is a collective, so all of them must call it."""

    #: The device of the collectives' tensors, or None if this rank decides alone.
    device: torch.device | None = None

    def least(self, *values: float) -> Sequence[float]:
        """Return the smallest of each value over the ranks."""
        if self.device is None:
            return values
        shared = torch.tensor(values, dtype=torch.float32, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MIN)
        return shared.tolist()

    def obstacle(self, own: str | None) -> str | None:
        """Return this rank's reason not to merge, or else say whether another rank has one."""
        return None if self.least(not own)[0] else own or ELSEWHERE


ELSEWHERE = "another rank cannot merge them"


def why_units_are_unknown(decoder: Any) -> str | None:
    """Say why the decoder's FSDP2 units are not just its layers, and those that `call_outer_units` calls."""
    # The units of a pass with no gradients, such as a reference model's, may hold several layers.
    if torch.is_grad_enabled() and not all(_gathers(x) or _gathers(_modules.unwrapped(x)) for x in layers.of(decoder)):
        return "FSDP does not shard each layer as a unit"
    known = {decoder.get_input_embeddings(), *_last_norms(decoder), *layers.of(decoder)}
    others = (x for child in decoder.children() if child not in known for x in _outside(child, known))
    return "FSDP shards a part of the decoder that merging would skip" if any(map(_gathers, others)) else None


def call_outer_units(decoder: Any, input_ids: Tensor) -> None:
    """Call the embeddings and the last norm on one token, in a micro-batch whose layers have already run.

    FSDP2 may group either with the head, whose weight is then whole, and gets its gradient, only after such a call.
    """
    hidden = decoder.get_input_embeddings()(input_ids[:1, :1])
    for norm in _last_norms(decoder):
        norm(hidden.detach())


def zero_outer_gradients(decoder: Any) -> None:
    """Give the embeddings and the last norm zero gradients, in a micro-batch whose backward will not reach them.

    FSDP2 widens the gradients that it accumulates, and requires all in a unit, such as the head's, to have one dtype.
    """
    for module in decoder.get_input_embeddings(), *_last_norms(decoder):
        for parameter in module.parameters():
            if parameter.requires_grad and parameter.grad is None and not is_dtensor(parameter):
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def gather_outer_units(model: Module, decoder: Module) -> None:
    """Gather the weights outside the layers, for a backward that does not start at the model's output."""
    for module in _outside(model, set(layers.of(decoder))):
        if _gathers(module):
            module.unshard()


def _last_norms(decoder: Any) -> list[Module]:
    norms = (x for x in decoder.children() if "Norm" in type(x).__name__)
    return [x for x in norms if all(y.shape == (decoder.config.hidden_size,) for y in x.parameters())]


def _outside(module: Module, skipped: set[Module]) -> list[Any]:
    return [] if module in skipped else [module, *(x for y in module.children() for x in _outside(y, skipped))]


def _gathers(module: Module) -> bool:
    return _modules.is_sharded(module) and hasattr(module, "unshard")
