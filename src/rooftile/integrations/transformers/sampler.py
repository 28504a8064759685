"""Sampling from a patched causal LM. The model runs its usual forward, in which attention reads and fills our cache."""

from typing import Any

import torch
from torch import Tensor

from rooftile.integrations.compat import _modules
from rooftile.integrations.transformers import checkpointing, forwards, layers, mergeable, readers
from rooftile.integrations.transformers.calls import parameter_names
from rooftile.integrations.transformers.decoder import SAMPLE, DecoderPatch
from rooftile.layer.step import Step
from rooftile.ops.moe import packed
from rooftile.runtime import capture
from rooftile.sampling import drawing, waves
from rooftile.sampling.cache import Cache, CannotSample
from rooftile.sampling.drawing import Filters
from rooftile.sampling.wave import PREFILL_TOKENS, Prompt, Tally, Wave, WaveSettings
from rooftile.sampling.waves import Budget

# While prompts are computed, a layer holds about this many values for each of a token's channels.
_WORKING_VALUES = 24


class Sampler:
    def __init__(self, model: Any) -> None:
        """Raise `CannotSample` for any problem that can be found without calling the model."""
        self._model, self.language_model = model, model.get_base_model() if hasattr(model, "get_base_model") else model
        if not hasattr(self.language_model, "get_decoder") or self.language_model.get_output_embeddings() is None:
            raise CannotSample(f"{type(model).__name__} is not a causal language model of transformers")
        self.decoder = self.language_model.get_decoder()
        if (patch := forwards.find(self.decoder, DecoderPatch)) is None:
            raise CannotSample("the model's attention is not patched: call rooftile.patch, and read its report")
        self._patch, self.activity, self._layers = patch, patch.features[SAMPLE], layers.of(self.decoder)
        self._embeddings = self.decoder.get_input_embeddings().weight
        self.device, self.classes = self._embeddings.device, _modules.whole_shape(self._embeddings)[0]

    def require_suited(self, length: int) -> None:
        """Raise `CannotSample` unless the model, as it is now, can sample rows of up to `length` tokens."""
        positions = getattr(self.decoder.config, "max_position_embeddings", None) or length
        if length > positions:
            raise CannotSample(f"a prompt and its new tokens take {length} positions, and the model has {positions}")
        if length > mergeable.longest_row(self.decoder):
            raise CannotSample("RoPE's frequencies change with the length of a row")
        if getattr(getattr(self._model, "active_peft_config", None), "is_prompt_learning", False):
            raise CannotSample("PEFT adds virtual tokens to the prompts")
        if self._patch.is_hybrid and (obstacle := self._patch.why_mixers_are_unknown(self.decoder)):
            raise CannotSample(obstacle)
        if not self._layers:
            raise CannotSample("the decoder has no usual layers")
        if "logits_to_keep" not in parameter_names(type(self.language_model).forward):
            raise CannotSample("the model cannot leave out its prompts' logits")
        modules = _modules.within(self._model)
        if any(map(_modules.is_sharded, modules)):
            raise CannotSample("the weights are sharded")
        self._weights = [x for module in modules for x in _modules.parameters(module).values() if x is not None]
        if any(x.device != self.device or type(x).__name__ == "DTensor" for x in self._weights):
            raise CannotSample("the weights are sharded, or lie on several devices")
        if readers.any_is_hooked(modules):
            raise CannotSample("a hook watches a module, and would not see the calls that a graph repeats")

    def sample(
        self, prompts: list[Prompt], uniforms: Tensor, filters: Filters, ends: tuple[int, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        graphs = "graphs" in self._patch.features and capture.is_available(self.device)
        settings, tally = WaveSettings(uniforms.shape[1], filters, ends, graphs), Tally()
        for layer in self._layers:
            checkpointing.take_over(layer)
        with torch.no_grad():
            wide = self._weights_to_cast()
            budget, casts = self._budget(prompts, settings), sum(x.nbytes // 2 for x in wide)
            lends = 0 < 2 * casts < budget.room
            with Step(wide if lends else (), None).sampling():
                budget = budget._replace(room=budget.room - casts * lends)
                found = waves.sample_rows(self._logits, prompts, uniforms, settings, budget, tally)
        self._report(tally, sum(map(len, prompts)) + len(prompts) * (int(found[1].sum(1).max()) - 1))
        return found

    def _logits(self, ids: Tensor, positions: Tensor, columns: Tensor | int, cache: Cache) -> Tensor:
        # Given no mask, transformers would wait for the GPU to look for documents in the positions.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        unwanted = dict.fromkeys((f"output_{x}" for x in readers.recorded_outputs(self.decoder, {})), False)
        with readers.announced(readers.ModelCall(self.language_model, cache=cache)):
            logits: Tensor = self._model(**inputs, **unwanted, logits_to_keep=columns, use_cache=False)[0]
        if cache.attended + cache.recurred < len(self._layers):
            raise CannotSample(next(iter(self._patch.activity.fallbacks), "a layer does not run our attention"))
        return logits

    def _weights_to_cast(self) -> list[Tensor]:
        """List the large fp32 weights, which autocast would otherwise cast again for each token."""
        width = self._embeddings.shape[-1]
        wide = (x for x in self._weights if x.dtype == torch.float32 and x is not self._embeddings)
        return [x for x in wide if x.dim() == 2 and 16 * min(x.shape) >= width]

    def _budget(self, prompts: list[Prompt], settings: WaveSettings) -> Budget:
        if not self._patch.slot_bytes:
            # A prompt of one token shows how much the layers cache.
            uniforms = torch.zeros(1, 1, drawing.STAGES, dtype=torch.float64, device=self.device)
            Wave(self._logits, [prompts[0][:1]], uniforms, settings._replace(most_tokens=1), tally := Tally()).run()
            self._patch.slot_bytes, self._patch.state_bytes = tally.slot_bytes, tally.state_bytes
        planner, lengths = checkpointing.planner_of(self.decoder), [len(x) for x in set(prompts)]
        tokens = max(*lengths, min(PREFILL_TOKENS, sum(lengths)))
        working = tokens * _WORKING_VALUES * self._embeddings[0].nbytes + packed.dequantized_bytes(self._weights)
        # The room has a floor. Under a limit that cannot be met, waves of one row would save little compared with the
        # prefill's memory, and take very long.
        room = torch.inf if planner is None else max(planner.room(self.device) - working, working / 2)
        return Budget(
            room, self._patch.slot_bytes, self.classes * settings.filters.bytes_per_logit() + self._patch.state_bytes
        )

    def _report(self, tally: Tally, tokens_given: int) -> None:
        self._patch.slot_bytes, self._patch.state_bytes = tally.slot_bytes, tally.state_bytes
        self.activity.ran("from CUDA graphs" if tally.replayed else SAMPLE)
        if tally.why_not_replayed:
            self._patch.features["graphs"].fell_back(f"sampling runs eagerly: {tally.why_not_replayed}", expected=True)
        first = forwards.find(_modules.unwrapped(self._layers[0]), layers.LayerPatch)
        if first is not None and first.work is not None:
            first.work.add(tokens_given, tally.tokens_computed)
