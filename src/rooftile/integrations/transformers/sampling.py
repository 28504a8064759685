"""`sample`, and the checks of its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rooftile.integrations.transformers.patching import require_module
from rooftile.integrations.transformers.sampler import Sampler
from rooftile.runtime import checks
from rooftile.sampling import waves
from rooftile.sampling.drawing import Filters
from rooftile.sampling.wave import Prompt
from rooftile.sampling.waves import SampleResult


def sample(
    model: Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    num_samples: int = 1,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    eos_token_id: int | Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> SampleResult:
    """Continue each prompt, with the weights and adapters that a patched causal LM has now.

    Each distinct prompt is computed and cached once. A model or a length that we cannot serve raises `ValueError`.

    Args:
        input_ids, attention_mask: (batch, length). The padding may be on either side.
        temperature, top_k, top_p, min_p: These act as in transformers. With `top_k=1` the likeliest token is taken.
        eos_token_id: The id or ids that end a row. The default is the model's own, and with `[]` no row ends early.
    """
    require_module(model)
    checks.integer("max_new_tokens", max_new_tokens, 1)
    checks.integer("num_samples", num_samples, 1)
    filters = checked_filters(temperature, top_k, top_p, min_p)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    sampler = Sampler(model)
    ends = checked_ends(_setting(sampler, "eos_token_id") if eos_token_id is None else eos_token_id)
    prompts = [x for x in _checked_prompts(input_ids, attention_mask, sampler.classes) for _ in range(num_samples)]
    sampler.require_suited(max(map(len, prompts)) + max_new_tokens)
    uniforms = waves.uniforms_for(len(prompts), max_new_tokens, generator, sampler.device)
    padding = next(x for x in (_setting(sampler, "pad_token_id"), *ends, 0) if x is not None and x >= 0)
    return waves.result_of(*sampler.sample(prompts, uniforms, filters, ends), padding)


def checked_filters(temperature: float, top_k: int, top_p: float, min_p: float) -> Filters:
    if temperature == 0:
        raise ValueError("temperature must be above 0. For the likeliest tokens, pass top_k=1")
    top_k, top_p = checks.integer("top_k", top_k, 0), checks.number("top_p", top_p, 0, 1)
    return Filters(checks.divisor("temperature", temperature), top_k, top_p, checks.number("min_p", min_p, 0, 1))


def _setting(sampler: Sampler, name: str) -> Any:
    configs = getattr(sampler.language_model, "generation_config", None), sampler.decoder.config
    return next((x for config in configs if (x := getattr(config, name, None)) is not None), None)


def checked_ends(ids: Any) -> tuple[int, ...]:
    ids = ids.tolist() if isinstance(ids, Tensor) else [] if ids is None else ids
    return tuple(checks.integer("eos_token_id", x, 0) for x in (ids if isinstance(ids, list | tuple) else [ids]))


def _checked_prompts(ids: Tensor, mask: Tensor | None, classes: int) -> list[Prompt]:
    checks.tensor("input_ids", ids, (torch.int64, torch.int32))
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"input_ids must have shape (batch, length), and not be empty, got {tuple(ids.shape)}")
    if mask is not None:
        checks.tensor("attention_mask", mask, checks.MASKS, shape=ids.shape)
    ids = ids.cpu()
    present = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.cpu() != 0
    if not present.any(1).all():
        raise ValueError("each prompt needs a token, and a row of attention_mask has none")
    if ((ids < 0) | (ids >= classes))[present].any():
        raise ValueError(f"input_ids must lie between 0 and {classes - 1}")
    return [tuple(row[kept].tolist()) for row, kept in zip(ids, present, strict=True)]
