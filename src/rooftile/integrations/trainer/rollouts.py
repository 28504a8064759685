"""Sampling the completions of GRPO and RLOO with `rooftile.sample`, where the trainer would call `generate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rooftile.integrations.compat import _modules, _origins, _transformers, _trl
from rooftile.integrations.transformers import decoder
from rooftile.integrations.transformers.sampler import Sampler
from rooftile.integrations.transformers.sampling import checked_ends, checked_filters, sample
from rooftile.runtime import memory
from rooftile.sampling.cache import CannotSample
from rooftile.sampling.drawing import Filters

#: The settings of a generation config that we follow, and those that do not bear on the tokens.
_FOLLOWED = {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "eos_token_id", "pad_token_id"}
_HARMLESS = {"bos_token_id", "max_length", "use_cache", "cache_implementation", "disable_compile", "compile_config"}
_HARMLESS |= {"transformers_version", "length_penalty", "early_stopping", "renormalize_logits", "prefill_chunk_size"}


def wrapper_for(trainer: Any, samples: bool) -> Callable[..., Any] | None:
    """Return what should take the place of the trainer's method for generating, if anything."""
    if not hasattr(trainer.args, "num_generations") or not hasattr(trainer, _trl.GENERATING_METHOD):
        return None
    generate = getattr(trainer, _trl.GENERATING_METHOD)
    if getattr(trainer, "use_vllm", False):
        return partial(_after_making_room, trainer, generate) if trainer.args.vllm_mode == "colocate" else None
    return partial(_with_our_sampling, trainer.model, generate) if samples else None


def _after_making_room(trainer: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Free cached memory, and then generate.

    When vLLM wakes, it takes back its share of the GPU through an allocator that cannot use PyTorch's cached memory.
    """
    settings = trainer.args
    _, free, total = memory.of(settings.device)
    if settings.vllm_enable_sleep_mode and free < (settings.vllm_gpu_memory_utilization + _GRAPHS_SHARE) * total:
        decoder.drop_graphs(trainer.model)
    memory.give_back(settings.device)
    return generate(*args, **kwargs)


# The graphs' pools count as free memory, but cannot be given back while the graphs live.
_GRAPHS_SHARE = 0.05


def _with_our_sampling(model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _modules.replacing(model, generate=partial(_generate, model, model.generate)):
        return generate(*args, **kwargs)


def _generate(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        sampler = Sampler(model)
    except CannotSample:
        # The report already says why attention is not patched.
        return own(*args, **kwargs)
    try:
        if not (_origins.is_library_code(own) and _origins.is_library_code(type(sampler.language_model).generate)):
            raise CannotSample("the model has its own generate")
        if others := sorted(kwargs.keys() ^ {"input_ids", "attention_mask", "generation_config"}) or args:
            raise CannotSample(f"generate is called with other arguments ({', '.join(map(str, others))[:60]})")
        return _sampled(
            model, _transformers.generation_settings(sampler.language_model, kwargs["generation_config"]), kwargs
        )
    except CannotSample as reason:
        sampler.activity.fell_back(f"{reason}, so generate runs")
    return own(*args, **kwargs)


def _sampled(model: Any, settings: tuple[dict[str, Any], dict[str, Any]], kwargs: dict[str, Any]) -> Tensor:
    """Return each prompt with its completion, as `generate` does."""
    (chosen, defaults), ids, mask = settings, kwargs["input_ids"], kwargs["attention_mask"]
    for name in sorted(chosen.keys() - _FOLLOWED - _HARMLESS):
        if chosen[name] != defaults.get(name, False) and not name.startswith("_"):
            raise CannotSample(f"the generation config sets {name}")
    if "max_new_tokens" not in chosen or not mask.any(1).all():
        raise CannotSample("there is no max_completion_length, or a prompt is empty")
    options = {name: chosen[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in chosen}
    options = options if chosen["do_sample"] else {"top_k": 1}
    ends = chosen.get("eos_token_id", [])
    try:
        checked_filters(**Filters(**options)._asdict()), checked_ends(ends)
    except (TypeError, ValueError) as error:
        raise CannotSample(f"its {error}") from error
    found = sample(model, ids, mask, max_new_tokens=chosen["max_new_tokens"], eos_token_id=ends, **options)
    tokens = found.tokens.where(found.mask != 0, chosen["pad_token_id"]) if "pad_token_id" in chosen else found.tokens
    return torch.cat([ids, tokens.to(ids.device)], 1)
