"""A wave is a batch of rows that are sampled together.

It prefills their prompts once, and then decodes step by step.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.ops.attention.reach import Reach, cut_at
from rooftile.ops.decoding.places import places_of
from rooftile.runtime import capture
from rooftile.sampling.cache import Cache, Prefill
from rooftile.sampling.drawing import Filters, draw
from rooftile.sampling.states import PromptHistory

Prompt = tuple[int, ...]
#: A function that returns logits. It takes the ids, the positions, the columns whose logits are wanted (or 0 for all),
#: and the cache.
Model = Callable[[Tensor, Tensor, Tensor | int, Cache], Tensor]

#: One prefill call takes at most this many tokens, unless a single prompt is longer.
PREFILL_TOKENS = 2**13
#: The host checks for finished rows at intervals of this many steps.
CHECK_EVERY = 8
# Capturing a CUDA graph takes about as long as two eager steps, so it needs `_FEWEST_REPLAYS` to pay off. Below
# `_FEWEST_TO_HALVE` rows, a step's time hardly depends on the count of rows.
_FEWEST_REPLAYS, _FEWEST_TO_HALVE = 3, 64


class WaveSettings(NamedTuple):
    most_tokens: int
    filters: Filters
    ends: tuple[int, ...]
    graphs: bool


class Tally:
    """Statistics over all the waves of one call of `sample`."""

    def __init__(self) -> None:
        self.tokens_computed = self.slot_bytes = self.state_bytes = 0
        self.replayed, self.why_not_replayed = False, ""


class Wave:
    def __init__(
        self, model: Model, prompts: Sequence[Prompt], uniforms: Tensor, settings: WaveSettings, tally: Tally
    ) -> None:
        """Equal prompts must be adjacent.

        `uniforms` is (rows, tokens, stages), so that no row's draws depend on the other rows.
        """
        self._model, self._uniforms, self._settings, self._tally = model, uniforms, settings, tally
        self._distinct = list(dict.fromkeys(prompts))
        starts = [0, *itertools.accumulate(map(len, self._distinct))]
        numbers, self._room = {prompt: i for i, prompt in enumerate(self._distinct)}, settings.most_tokens - 1
        self._prompt_numbers = [numbers[prompt] for prompt in prompts]
        own = [starts[-1] + row * self._room for row in range(len(prompts))]
        self._slots = [(starts[numbers[x]], len(x), first) for x, first in zip(prompts, own, strict=True)]
        self._cache = Cache(starts[-1] + len(prompts) * self._room)
        self._tokens = uniforms.new_zeros(uniforms.shape[:2], dtype=torch.int64)
        self._logprobs = uniforms.new_zeros(uniforms.shape[:2], dtype=torch.float32)
        self._mask = torch.zeros_like(self._tokens, dtype=torch.bool)
        self._ends = self._tokens.new_tensor(settings.ends)
        #: How many generated tokens each row has in the cache. The row's latest token is not yet among them.
        self._step = self._tokens.new_full((1,), -1)
        self._keep_rows(list(range(len(prompts))))

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens, their mask and their log-probabilities. Values outside the mask are undefined."""
        self._take(self._prefill()[self._tokens.new_tensor(self._prompt_numbers)])
        self._tally.slot_bytes, remaining = self._cache.slot_bytes, self._room
        while remaining and self._drop_ended_rows():
            remaining -= self._decode_until_rows_end(remaining)
        return self._tokens, self._mask, self._logprobs

    def _prefill(self) -> Tensor:
        found, states, first = [], [], 0
        for prompts in _in_calls(self._distinct):
            ids = self._tokens.new_tensor([list(itertools.chain(*prompts))])
            positions = torch.cat([torch.arange(len(x), device="cpu") for x in prompts]).to(ids.device)[None]
            bounds = ids.new_tensor([0, *itertools.accumulate(map(len, prompts))])
            history = PromptHistory([len(x) for x in prompts], ids.device)
            self._cache.begin(Prefill(first, Reach(True, None, *cut_at(bounds, ids.shape[1])), history))
            found.append(self._model(ids, positions, bounds[1:] - 1, self._cache)[0])
            states.append(history.states)
            first += ids.shape[1]
        while states[0]:
            self._cache.states.append(torch.cat([x.pop(0) for x in states]))
        self._cache.keep_states(self._prompt_numbers)
        self._tally.state_bytes = sum(x[0].nbytes for x in self._cache.states)
        self._tally.tokens_computed += first
        return torch.cat(found)

    def _keep_rows(self, rows: list[int]) -> None:
        self._rows, self._index = rows, self._tokens.new_tensor(rows)
        self._places = places_of([self._slots[row] for row in rows], self._step, self._room)

    def _drop_ended_rows(self) -> bool:
        """Remove the finished rows, and return whether any row is left."""
        live = [i for i, is_live in enumerate(self._places.live.tolist()) if is_live]
        if 0 < len(live) < len(self._rows):
            self._keep_rows([self._rows[i] for i in live])
            self._cache.keep_states(live)
        return bool(live)

    def _decode_until_rows_end(self, most: int) -> int:
        """Decode until enough rows have finished, and return the count of steps taken.

        Under a CUDA graph, finished rows stay in the batch until a new capture would pay off.
        """
        rows, device = len(self._rows), self._step.device
        captures = self._settings.graphs and most > _FEWEST_REPLAYS and not self._tally.why_not_replayed
        with capture.Repeated(self._decode, device if captures else None) as decode:
            for taken in range(1, most + 1):
                decode()
                if taken % CHECK_EVERY == 0 and self._ends.numel():
                    enough = (rows // 2 if rows >= _FEWEST_TO_HALVE else 0) if decode.is_replayed else rows - 1
                    if int(self._places.live.sum()) <= enough:
                        break
            self._tally.replayed |= decode.is_replayed
            self._tally.why_not_replayed = self._tally.why_not_replayed or decode.failure
        self._tally.tokens_computed += taken * rows
        return taken

    def _decode(self) -> None:
        self._cache.begin(self._places)
        ids, positions = self._tokens[self._index, self._step], self._places.rows[:, 1] + self._step
        self._take(self._model(ids[:, None], positions[:, None], 0, self._cache)[:, 0])

    def _take(self, logits: Tensor) -> None:
        """Draw each row's next token. Every update is in place, so that a CUDA graph can replay it."""
        at, live = (self._index, self._step.add_(1)), self._places.live
        tokens, logprobs = draw(logits, self._uniforms[at], self._settings.filters)
        self._tokens[at], self._logprobs[at], self._mask[at] = tokens, logprobs.float(), live
        live &= (tokens[:, None] != self._ends).all(1)


def _in_calls(prompts: list[Prompt]) -> list[list[Prompt]]:
    calls: list[list[Prompt]] = []
    tokens = PREFILL_TOKENS
    for prompt in prompts:
        if tokens + len(prompt) > PREFILL_TOKENS:
            calls.append([])
            tokens = 0
        calls[-1].append(prompt)
        tokens += len(prompt)
    return calls
