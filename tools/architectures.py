"""Patch a tiny model of each causal architecture in the installed transformers, and compare it with the plain one.

Each trains on a plain batch, a padded one and a packed one. It prints the parts that ran, and any that are wrong.
"""

import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rooftile

SIZES = {
    32: "hidden_size d_model n_embd word_embed_proj_dim embedding_size",
    48: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp prefix_dense_intermediate_size",
    16: "head_dim v_head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    8: "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window num_hidden_layers n_layer",
    2: "num_attention_heads n_head num_key_value_heads num_experts_per_tok moe_k eos_token_id",
    1: "n_group topk_group bos_token_id first_k_dense_replace",
    0: "pad_token_id",
    64: "vocab_size vocab_size_per_layer_input",
}
MOST_PARAMETERS = 2 * 10**7


def tiny(model_type):
    own = transformers.AutoConfig.for_model(model_type)
    changes = {name: size for size, names in SIZES.items() for name in names.split() if name in vars(own)}
    changes |= {name: 0.0 for name, x in vars(own).items() if "drop" in name or "jitter" in name if type(x) is float}
    changes |= {"output_router_logits": True} if hasattr(own, "output_router_logits") else {}
    if hasattr(own, "qk_rope_head_dim"):
        changes.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(model_type, **changes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def batches():
    tokens = torch.randint(3, 64, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 9, [1, 1, 0, 1, 1, 0, 0, 0, 0], [0] * 3 + [1] * 6])
    # No label is predicted from the left padding, for which eager attention would have to fall back.
    labels = tokens.where((mask > 0) & (mask.cumsum(1) > 1), -100)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]] * 3)
    plain = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return {
        "plain": plain,
        "padded": plain | {"attention_mask": mask, "labels": labels},
        "packed": plain | {"position_ids": positions},
    }


def results(model, batch):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**batch).loss
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return loss.detach(), torch.cat([g.flatten() for g in gradients])


def verdict(model_type, dtype=torch.float32):
    """What to print, and whether all is well."""
    try:
        plain = tiny(model_type).to(dtype)
        expected = {name: results(plain, batch) for name, batch in batches().items()}
    except Exception as error:
        if dtype == torch.float64:
            return "WRONG in fp32, and the plain model does not run in fp64", False
        return f"not tried: the plain model raises {type(error).__name__}", True
    model = copy.deepcopy(plain)
    try:
        report = rooftile.patch(model)
        for name, batch in batches().items():
            for found, exact in zip(results(model, batch), expected[name], strict=True):
                if (found - exact).norm() > 1e-3 * exact.norm() or found.isnan().any() > exact.isnan().any():
                    if dtype == torch.float32:
                        # Some of these random models magnify fp32's rounding that much.
                        return verdict(model_type, torch.float64)
                    return f"WRONG on the {name} batch, by {(found - exact).norm() / exact.norm():.2g}", False
    except Exception as error:
        return f"CRASHED: {type(error).__name__}: {error}", False
    reasons = {f"{e.part}: {e.note}" for e in (*report.skipped, *report.fell_back) if e.note != "it has none"}
    return f"{' '.join(dict.fromkeys(entry.part for entry in report.ran))} | {'; '.join(sorted(reasons))}", True


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    failures = 0
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        line, well = verdict(model_type)
        print(f"{model_type:24}{line}", flush=True)
        failures += not well
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
