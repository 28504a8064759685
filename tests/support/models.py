"""Tiny Hugging Face models, and how two of them are compared."""

import re
from collections import Counter

import torch
import transformers
from harness import DEVICE, errors

import rooftile

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True}
LATENT_ATTENTION = {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16}
# Each family's options, and the parts that it gets.
FAMILIES = {
    "Llama": ({}, "head norm residual mlp rope"),
    "Mistral": ({}, "head norm residual mlp rope"),
    "Qwen2": ({"tie_word_embeddings": True}, "head norm residual mlp rope"),
    "Qwen3": ({}, "head norm residual mlp rope"),
    "Qwen3Moe": (
        EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0]},
        "head norm residual mlp rope experts",
    ),
    "Mixtral": (EXPERTS, "head norm residual rope experts"),
    "Gemma2": ({"final_logit_softcapping": 0.7}, "head norm residual mlp rope"),
    "Gemma3Text": ({"layer_types": ["sliding_attention", "full_attention"]}, "head norm residual mlp rope"),
    "Phi3": ({}, "head norm residual mlp rope"),
    "Granite": ({"logits_scaling": 0.3}, "head norm residual mlp rope"),
    "Cohere": ({"logit_scale": 2.5}, "head norm mlp rope"),
    "Olmo2": ({}, "head norm mlp rope"),
    "GptOss": (EXPERTS, "head norm residual rope experts"),
    # A bias on the keys gets a gradient of zero, which has no relative error.
    "OPT": ({"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0, "enable_bias": False}, "head norm"),
    "Mamba": ({"state_size": 4}, "head norm"),
    "DeepseekV3": (LATENT_ATTENTION, "head norm residual mlp"),
    "GPTNeoX": ({"attention_bias": False}, "head norm mlp"),
    "Nemotron": ({}, "head norm residual mlp rope"),
    "Starcoder2": ({"use_bias": False}, "head norm residual mlp rope"),
    "Olmo": ({}, "head norm residual mlp rope"),
    "Lfm2": ({"layer_types": ["conv", "full_attention"]}, "head norm residual mlp rope"),
}
DELTA = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
# As in the real checkpoints, a quarter of each head is rotated, and there are more heads of values than of keys.
HYBRIDS = {
    "Qwen3_5Text": DELTA | {"head_dim": 32},
    "Qwen3Next": DELTA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "Lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
}
HYBRIDS["Qwen3Next"] |= {"shared_expert_intermediate_size": 16}
NARROW = {"num_experts": 4, "moe_intermediate_size": 24}
GROUPED = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 24,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
EXPERT_FAMILIES = {
    "Mixtral": {},
    "Qwen2Moe": NARROW | {"shared_expert_intermediate_size": 16},
    "Qwen3Moe": NARROW | {"mlp_only_layers": []},
    "Olmoe": {"num_experts": 4},
    "DeepseekV3": GROUPED,
    "Glm4Moe": GROUPED,
    # transformers 5.17 cannot compute this family's balancing loss.
    "GraniteMoe": {"output_router_logits": False},
    "GptOss": {},
}
CLASSES = 50
# How many of a tiny Llama's modules run each part in a step, as `ran` counts them.
EVERYTHING = {"head": 1, "norm": 5, "residual": 2, "mlp": 2, "rope": 2}


def tiny(family="Llama", **options):
    """Build a tiny model. Every parameter is random, so that a norm's weight matters."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    own = FAMILIES[family][0] if family in FAMILIES else {}
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": CLASSES, "num_hidden_layers": 2, "head_dim": 16} | sizes | ids | own | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def hybrid(family="Qwen3_5Text", **options):
    """The rates of decay are small, so that a state lasts."""
    model = tiny(family, **HYBRIDS[family] | options)
    for name, parameter in model.named_parameters():
        parameter.data -= 4 * name.endswith("A_log")
    return model


def with_mamba():
    """Build a hybrid whose recurrent mixer rooftile does not implement."""
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
    return tiny("Bamba", attn_layer_indices=[1], **mamba)


def with_experts(family, **options):
    """Build a model with four experts a layer, of which each token takes two. Most families add a balancing loss."""
    routing = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    return tiny(family, **routing | EXPERT_FAMILIES[family] | options)


def loaded(folder, family="Llama", **options):
    """Load a tiny model as users do: from disk, in evaluation mode, and with transformers' own defaults."""
    tiny(family, **options).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


def patched(model, **options):
    rooftile.patch(model, **options)
    return model


def with_report(model, **options):
    """Patch the model, and return it with its report. If the pair is copied, the new report follows the new model."""
    return model, rooftile.patch(model, **options)


def ran(report, parts=("head", "norm", "residual", "mlp", "rope", "experts")):
    """Count the modules that have run each of these parts. A head that kept its logits counts as "loss"."""
    entries = (entry for entry in report.ran if entry.part in parts)
    modules = {("loss" if entry.note == "cross_entropy" else entry.part, entry.name) for entry in entries}
    return Counter(part for part, _ in modules)


def printed_as_ran(text):
    """List the parts on each line of a printed report that says what ran."""
    lines = re.findall(r"^ran: (.*)", text, re.MULTILINE)
    return [part for line in lines for part in re.sub(r" \(.*?\)", "", line).split(", ")]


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


def patch_and_compare(results_of, model, inputs, **options):
    """Patch the model, require that `results_of(model, inputs)` is what it was before, and return the report."""
    expected = results_of(model, inputs)
    report = rooftile.patch(model, **options)
    same(results_of(model, inputs), expected)
    return report


def trainer(model, folder, arguments=None, **options):
    """Build a Trainer for two steps of two micro-batches each. It evaluates on the rows that it trains on."""
    rows = torch.randint(3, CLASSES, (8, 6), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": x, "labels": x.where(torch.arange(6) > i % 4, -100)} for i, x in enumerate(rows)]
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": DEVICE.type == "cpu"}
    arguments = transformers.TrainingArguments(
        folder, learning_rate=0.1, per_device_eval_batch_size=4, **steps, **quiet, **arguments or {}
    )
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **options)


def same(found, expected, bound=1e-5):
    assert found.keys() == expected.keys()
    for name, gap in errors(found, expected).items():
        assert gap <= bound, (name, gap)
