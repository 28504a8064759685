"""Tiny Hugging Face models, and how two of them are compared."""

import torch
import transformers
from harness import DEVICE, errors

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True}
# Each family's options, and the parts that it gets.
FAMILIES = {
    "Llama": ({}, "head norm residual mlp rope"),
    "Mistral": ({}, "head norm residual mlp rope"),
    "Qwen2": ({"tie_word_embeddings": True}, "head norm residual mlp rope"),
    "Qwen3": ({}, "head norm residual mlp rope"),
    "Qwen3Moe": (EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0]}, "head norm residual mlp rope"),
    "Mixtral": (EXPERTS, "head norm residual rope"),
    "Gemma2": ({"final_logit_softcapping": 0.7}, "head norm residual mlp rope"),
    "Gemma3Text": ({"layer_types": ["sliding_attention", "full_attention"]}, "head norm residual mlp rope"),
    "Phi3": ({}, "head norm residual mlp rope"),
    "Granite": ({"logits_scaling": 0.3}, "head norm residual mlp rope"),
    "Cohere": ({"logit_scale": 2.5}, "head mlp"),
    "Olmo2": ({}, "head norm mlp rope"),
    "GptOss": (EXPERTS, "head norm residual"),
}
CLASSES = 50


def tiny(family="Llama", **options):
    """Every parameter is random, so that a norm's weight matters."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": CLASSES, "num_hidden_layers": 2, "head_dim": 16} | sizes | ids | FAMILIES[family][0] | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def batch(length=7):
    tokens = torch.randint(3, CLASSES, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return {
        "input_ids": tokens,
        "labels": tokens.where(torch.arange(length, device=DEVICE) > 1, -100),
        "use_cache": False,
    }


def results(model, call=None, **changes):
    model.zero_grad()
    loss = (model if call is None else call)(**batch() | changes)[0]
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def same(found, expected, bound=1e-5):
    assert found.keys() == expected.keys()
    for name, gap in errors(found, expected).items():
        assert gap <= bound, name
