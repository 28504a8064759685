"""One call of a decoder for a group of micro-batches, which hands each its rows and collects their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rooftile.integrations.transformers import micro_batches, readers
from rooftile.integrations.transformers.micro_batches import MicroBatch, Tokens

if TYPE_CHECKING:
    from rooftile.integrations.transformers.decoder import DecoderPatch


def run_ahead(
    patch: "DecoderPatch",
    decoder: Any,
    arguments: dict[str, Any],
    group: Sequence[MicroBatch],
    ahead: readers.ModelCall,
    idle: list[bool] | None,
) -> Any:
    """Call the decoder for the whole group. The `idle` rows, which need no backward, run separately under `no_grad`."""
    device, flags = arguments["input_ids"].device, {name: x for name, x in arguments.items() if isinstance(x, bool)}
    tokens, labels = micro_batches.joined(group, device, not ahead.is_fused)
    lengths = [x.tokens.input_ids.shape[1] for x in group for _ in range(len(x.tokens.input_ids))]

    def run(rows: Any, given: int) -> Any:
        columns = {name: x[rows] for name, x in zip(Tokens._fields, tokens, strict=True) if x is not None}
        with readers.announced(replace(ahead, labels=() if labels is None else (labels[rows],), tokens_given=given)):
            return patch.run(decoder, (), flags | columns | {"use_cache": False})

    if idle is None:
        return run(slice(None), sum(lengths))
    idle_tokens = sum(compress(lengths, idle))
    kept, left = (torch.tensor([i for i, x in enumerate(idle) if x == side], device=device) for side in (False, True))
    with torch.no_grad():
        finished = run(left, idle_tokens)["last_hidden_state"]
    output = run(kept, sum(lengths) - idle_tokens)
    output["last_hidden_state"] = _WithIdleRows.apply(output["last_hidden_state"], kept, finished, left)
    return output


class _WithIdleRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, kept: Tensor, finished: Tensor, left: Tensor) -> Tensor:
        ctx.rows = ctx.kept, ctx.left = kept.to(hidden.device), left.to(hidden.device)
        return torch.cat([hidden, finished])[torch.cat(ctx.rows).argsort()]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        dropped = grad[ctx.left]
        if dropped.nan_to_num(0, 0, 0).any():
            raise RuntimeError("a row with no advantage has a gradient after all: pass merge_batches=False")
        # The sum is zero, unless there is an overflow that a loss scaler must see.
        return grad[ctx.kept] + dropped.sum((0, 1)), None, None, None


class MergedPass:
    """The result of `run_ahead`. It hands each micro-batch its rows, and collects their gradients for one backward."""

    def __init__(self, output: Any, group: Sequence[MicroBatch], computes_padding: bool) -> None:
        self._kind, self._hidden = type(output), output["last_hidden_state"]
        self.computes_padding, self._places, start = computes_padding, [], 0
        for rows, length in (x.tokens.input_ids.shape for x in group):
            self._places.append((slice(start, start + rows), slice(length)))
            start += rows
        #: The rows that each earlier micro-batch was given, by its index. Their gradients still await the backward.
        self._given: dict[int, Tensor] = {}
        self.has_answered: set[int] = set()

    @property
    def needs_backward(self) -> bool:
        return bool(self._hidden.requires_grad)

    @property
    def has_gradients(self) -> bool:
        """Whether any collected gradient has yet to go through the layers."""
        return any(x.grad is not None for x in self._given.values())

    def answer(self, number: int) -> Any:
        self.has_answered.add(number)
        if not self.needs_backward:
            rows = self._hidden[self._places[number]]
        elif number == len(self._places) - 1:
            rows = _LastRows.apply(self._hidden, self._places, self._given)
        else:
            rows = self._given[number] = self._hidden.detach()[self._places[number]].requires_grad_()
        return self._kind(last_hidden_state=rows.clone(memory_format=torch.contiguous_format))

    def settle(self) -> None:
        """Backpropagate any collected gradients that the last micro-batch's backward has not already used."""
        if self.has_gradients:
            with torch.autocast(self._hidden.device.type, enabled=False):
                self._hidden.backward(_collected(torch.zeros_like(self._hidden), self._places, self._given))


class _LastRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, places: list[Any], given: dict[int, Tensor]) -> Tensor:
        ctx.shape, ctx.places, ctx.given = hidden.shape, places, given
        return hidden[places[-1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = _collected(grad.new_zeros(ctx.shape), ctx.places, ctx.given)
        total[ctx.places[-1]] = grad
        return total, None, None


def _collected(total: Tensor, places: list[Any], given: dict[int, Tensor]) -> Tensor:
    while given:
        number, rows = given.popitem()
        if rows.grad is not None:
            total[places[number]] = rows.grad
    return total
