"""A tiny model of any architecture in transformers, and batches for it."""

import inspect
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

import rooftile

IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *IMAGE_TEXT})
IMAGE_TOKEN = 63
SIZES = {
    64: "vocab_size vocab_size_per_layer_input",
    IMAGE_TOKEN: "image_token_id image_token_index",
    62: "video_token_id video_token_index audio_token_id",
    61: "vision_start_token_id image_start_token_id boi_token_index boi_token_id",
    60: "vision_end_token_id image_end_token_id eoi_token_index eoi_token_id",
    48: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp prefix_dense_intermediate_size",
    32: "hidden_size d_model n_embd word_embed_proj_dim embedding_size embed_dim out_hidden_size projection_dim "
    "projector_input_dim projector_output_dim vision_output_dim mamba_d_ssm text_hidden_size emb_dim",
    16: "head_dim v_head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size image_size "
    "global_head_dim num_position_embeddings position_embedding_size mamba_d_head",
    8: "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window num_hidden_layers n_layer "
    "patch_size mm_tokens_per_image num_layers n_layers",
    2: "num_attention_heads n_head num_key_value_heads num_experts_per_tok moe_k eos_token_id num_heads depth "
    "linear_num_key_heads linear_num_value_heads attention_heads num_global_layers mamba_n_heads "
    "encoder_attention_heads decoder_attention_heads n_heads top_k_experts num_experts_per_token",
    1: "n_group topk_group bos_token_id first_k_dense_replace",
    0: "pad_token_id",
}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GROUPED_VALUES = {"linear_num_value_heads": 4}
# The further settings that some model types need, to run or to have their real checkpoints' structure.
# Each setting applies to whichever of the type's nested configs has that attribute.
SPECIAL = {
    "bailing_hybrid": {"num_experts": 16},
    "bamba": {"mamba_n_heads": 4},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"intermediate_size": 48, "num_kv_shared_layers": 0},
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "glm5_next": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "granitemoehybrid": {"mamba_n_heads": 4, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"intermediate_size": 128},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mllama": {"cross_attention_layers": [1], "intermediate_layers_indices": [0], "vision_output_dim": 64},
    "molmo3": {"vision_feature_layer": [1, 0]},
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"], GROUPED_VALUES),
    "qwen4_exp": INDEXER,
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
LISTS = {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]}
MOST_PARAMETERS = 2 * 10**7


def shrunk(own, special):
    """Return the arguments of a small config like this one."""
    names = vars(own)
    changes = {name: size for size, listed in SIZES.items() for name in listed.split() if name in names}
    changes = {
        name: [x] * 2 if isinstance(names[name], list | tuple) and "size" in name else x for name, x in changes.items()
    }
    changes |= {name: 0.0 for name, x in names.items() if "drop" in name or "jitter" in name if type(x) is float}
    changes |= {"output_router_logits": True} if hasattr(own, "output_router_logits") else {}
    changes |= {name: x for name, x in (LISTS | special).items() if name in names}
    if hasattr(own, "qk_rope_head_dim"):
        changes.pop("head_dim", None)
    for name, inner in names.items():
        if isinstance(inner, transformers.PreTrainedConfig):
            changes[name] = type(inner)(**shrunk(inner, special))
    return changes


def tiny(model_type):
    own = transformers.AutoConfig.for_model(model_type)
    config = transformers.AutoConfig.for_model(model_type, **shrunk(own, SPECIAL.get(model_type, {})))
    auto = transformers.AutoModelForImageTextToText if model_type in IMAGE_TEXT else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    model = auto.from_config(config).train()
    for module in model.modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            pairs = len(module.inv_freq)
            module.mrope_section = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def text_batches():
    tokens = torch.randint(3, 60, (3, 9), generator=torch.Generator().manual_seed(0))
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


def packed_and_apart():
    """Return a packed batch and a padded one of the same documents. Unpatched recurrent mixers need the second."""
    packed = text_batches()["packed"] | {"output_router_logits": False}
    ids, positions = packed["input_ids"], packed.pop("position_ids")
    rows = torch.nn.utils.rnn.pad_sequence([x for row in ids for x in row.split([3, 6])], True)
    apart = {"input_ids": rows, "attention_mask": rows.sign(), "labels": rows.where(rows > 0, -100)}
    return packed | {"position_ids": positions, "labels": ids.where(positions > 0, -100)}, packed | apart


def batch_with_one_prompt():
    tokens = torch.randint(3, 60, (3, 24), generator=torch.Generator().manual_seed(0))
    tokens[:, :18], positions = tokens[0, :18], torch.arange(24)
    mask = positions < torch.tensor([[24], [21], [23]])
    labels = tokens.where(mask & (positions > 15), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels, "use_cache": False}


def sampled_and_scored(model, plain):
    """Return the log-probabilities of some samples, and the plain model's of the same tokens."""
    ids = torch.randint(3, 60, (2, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 7, [0] * 4 + [1] * 3])
    found, scored = rooftile.sample(model, ids, mask, max_new_tokens=5, eos_token_id=[]), []
    for prompt, kept, tokens in zip(ids, mask, found.tokens, strict=True):
        logits = plain(input_ids=torch.cat([prompt[kept > 0], tokens])[None], use_cache=False).logits[0, -6:-1]
        scored.append(logits.detach().log_softmax(1).gather(1, tokens[:, None])[:, 0])
    return found.logprobs, torch.stack(scored)


def image_batch(model):
    """Return two padded rows with an image each, in the first layout that the model takes, or None."""
    names, generator = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)

    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}

    layouts = [pixels(2, 3, 16, 16), pixels(2, 1, 3, 16, 16)]
    layouts += [pixels(2, 3, 16, 16) | {"image_sizes": torch.full((2, 2), 16)}]
    layouts += [pixels(32, 48 * frames) | {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2)} for frames in (2, 1)]
    for layout in layouts:
        for count in (4, 16, 1, 17) if layout.keys() <= names.keys() else ():
            tokens = torch.tensor([[5, 61, *[IMAGE_TOKEN] * count, 60, 7, 8, 9, 10]] * 2)
            mask = (torch.arange(count + 7) < torch.tensor([[count + 7], [count + 5]])).long()
            batch = {"input_ids": tokens, "labels": tokens.where((tokens < 60) & (mask > 0), -100), "use_cache": False}
            batch |= {name: (tokens == IMAGE_TOKEN).long() for name in names if name.endswith("token_type_ids")}
            with suppress(Exception):
                model(**(batch := batch | layout | {"attention_mask": mask}))
                return batch
    return None


def results(model, batch):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**batch).loss
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return loss.detach(), torch.cat([g.flatten() for g in gradients])
