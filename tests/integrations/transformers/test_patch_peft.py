"""A patched model with PEFT's adapters."""

from collections import Counter

import peft
import pytest
import torch
from harness import DEVICE
from models import EVERYTHING, patched, results, same, tiny

pytest_plugins = ["patch_fixtures"]


@pytest.mark.filterwarnings("ignore:rooftile")
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("options", "without"),
    [
        ({"target_modules": "all-linear"}, "mlp"),
        ({"target_modules": ["gate_proj", "lm_head"]}, "mlp"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}, "residual"),
    ],
    ids=["layers", "head", "saved"],
)
def test_lora(patch_first, options, without, calls):
    """An MLP with adapters runs as a block of its own, which is not counted here."""

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False, **options))

    model = adapted(patched(tiny())) if patch_first else patched(adapted(tiny()))
    same(results(model), results(adapted(tiny())))
    assert calls == Counter(EVERYTHING | {without: 0})


@pytest.mark.parametrize("patch_first", [True, False])
def test_cpt_gets_the_logits_that_it_needs(patch_first, calls):
    def adapted(model):
        prompt = {"cpt_token_ids": [3, 4, 5, 6], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
        return peft.get_peft_model(model, peft.CPTConfig(task_type="CAUSAL_LM", **prompt))

    model = adapted(patched(tiny())) if patch_first else patched(adapted(tiny()))
    types = torch.full((2, 7), 4, device=DEVICE)
    same(results(model, input_type_mask=types), results(adapted(tiny()), input_type_mask=types))
    assert calls == Counter(EVERYTHING | {"head": 0, "loss": 1})


def test_prompt_tuning_keeps_the_fused_head(calls):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    same(results(adapted(patched(tiny()))), results(adapted(tiny())))
    assert calls == EVERYTHING
