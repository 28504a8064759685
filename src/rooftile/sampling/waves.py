"""Sampling all the rows, split into as few batches (waves) as memory allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rooftile.runtime import library, memory
from rooftile.sampling import drawing
from rooftile.sampling.wave import Model, Prompt, Tally, Wave, WaveSettings


@library.record
@dataclass(frozen=True)
class SampleResult:
    """The result of `sample`. Each tensor is (batch · num_samples, longest), and a prompt's samples are adjacent."""

    #: The new tokens. A row is padded after its end.
    tokens: Tensor
    #: 1 up to and including a row's end token, and then 0.
    mask: Tensor
    #: The tokens' log-probabilities under the tempered softmax, before any filter. They are 0 outside the mask.
    logprobs: Tensor


class Budget(NamedTuple):
    """The bytes that a wave may take, the bytes of one cached token, and the bytes of one row's logits and states."""

    room: float
    slot: int
    row: int


def sample_rows(
    model: Model, prompts: Sequence[Prompt], uniforms: Tensor, settings: WaveSettings, budget: Budget, tally: Tally
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `Wave.run` does, for all rows. If memory runs out, continue with waves of half the size."""
    numbers = {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
    order = sorted(range(len(prompts)), key=lambda row: numbers[prompts[row]])
    found, done, most = [], 0, len(order)
    while done < len(order):
        rows = order[done : done + most]
        rows = rows[: max(1, sum(x <= budget.room for x in _needs([prompts[i] for i in rows], settings, budget)))]
        try:
            found.append(Wave(model, [prompts[i] for i in rows], uniforms[rows], settings, tally).run())
            done += len(rows)
        except RuntimeError as error:
            if len(rows) == 1 or not memory.has_run_out(error):
                raise
            most = len(rows) // 2
    back = torch.tensor(order, device=uniforms.device).argsort()
    tokens, mask, logprobs = (torch.cat(parts)[back] for parts in zip(*found, strict=True))
    return tokens, mask, logprobs


def _needs(prompts: Sequence[Prompt], settings: WaveSettings, budget: Budget) -> Iterator[int]:
    """Yield the bytes that a wave needs for the first row, for the first two rows, and so on."""
    total, last = 0, None
    for prompt in prompts:
        total += budget.row + budget.slot * (settings.most_tokens + (0 if prompt == last else len(prompt)))
        last = prompt
        yield total


def uniforms_for(rows: int, tokens: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    source = device if generator is None else generator.device
    return torch.rand(rows, tokens, drawing.STAGES, generator=generator, dtype=torch.float64, device=source).to(device)


def result_of(tokens: Tensor, mask: Tensor, logprobs: Tensor, padding: int) -> SampleResult:
    logprobs = logprobs.where(mask, 0)
    longest, any_nan = torch.stack([mask.sum(1).max(), logprobs.isnan().any()]).tolist()
    if any_nan:
        raise RuntimeError("the model's logits hold NaN or infinity, so no token can be drawn")
    return SampleResult(*(x[:, :longest].contiguous() for x in (tokens.where(mask, padding), mask.long(), logprobs)))
