"""Published models' configurations, written out so that nothing is downloaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rooftile.bench.workload import require

# These options grow and shrink with the hidden size.
_WIDTHS = "intermediate_size", "moe_intermediate_size", "sliding_window", "num_experts", "num_local_experts"
_HEAD_COUNTS = "linear_num_key_heads", "linear_num_value_heads"


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    hidden: int
    layers: int
    classes: int
    heads: int
    key_heads: int
    #: The rest of the model's configuration, under transformers' names.
    options: Mapping[str, Any]
    #: One layer in this many sees the whole sequence, and the others a sliding window.
    full_attention_every: int = 1

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.options

    def config(self, hidden: int, layers: int, classes: int) -> Any:
        """Return the config at these sizes. The heads, widths, window and experts scale with the hidden size."""

        def scaled(size: int, multiple: int = 1) -> int:
            return max(1, size * hidden // self.hidden // multiple) * multiple

        options = dict(self.options)
        options |= {name: scaled(options[name], 16) for name in _WIDTHS if name in options}
        options |= {name: scaled(options[name]) for name in _HEAD_COUNTS if name in options}
        if "num_kv_shared_layers" in options:
            options["num_kv_shared_layers"] = options["num_kv_shared_layers"] * layers // self.layers
        if "hidden_size_per_layer_input" in options:
            options["vocab_size_per_layer_input"] = classes
        if self.full_attention_every > 1:
            # A model that is cut to a few layers keeps both kinds of layer.
            period = min(self.full_attention_every, layers)
            options["layer_types"] = [
                "sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)
            ]
        return require("transformers").AutoConfig.for_model(
            self.model_type,
            hidden_size=hidden,
            num_hidden_layers=layers,
            vocab_size=classes,
            num_attention_heads=scaled(self.heads),
            num_key_value_heads=math.gcd(scaled(self.heads), scaled(self.key_heads)),
            **options,
        )


_QWEN3 = {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 40960}

LLAMA_1B = Architecture(
    "Llama-3.2-1B",
    "llama",
    hidden=2048,
    layers=16,
    classes=128256,
    heads=32,
    key_heads=8,
    options={
        "head_dim": 64,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
)
QWEN3_06B = Architecture(
    "Qwen3-0.6B",
    "qwen3",
    hidden=1024,
    layers=28,
    classes=151936,
    heads=16,
    key_heads=8,
    options=_QWEN3 | {"intermediate_size": 3072, "tie_word_embeddings": True},
)
QWEN3_17B = Architecture(
    "Qwen3-1.7B",
    "qwen3",
    hidden=2048,
    layers=28,
    classes=151936,
    heads=16,
    key_heads=8,
    options=_QWEN3 | {"intermediate_size": 6144, "tie_word_embeddings": True},
)
QWEN3_4B = Architecture(
    "Qwen3-4B",
    "qwen3",
    hidden=2560,
    layers=36,
    classes=151936,
    heads=32,
    key_heads=8,
    options=_QWEN3 | {"intermediate_size": 9728, "tie_word_embeddings": True},
)
QWEN3_8B = Architecture(
    "Qwen3-8B",
    "qwen3",
    hidden=4096,
    layers=36,
    classes=151936,
    heads=32,
    key_heads=8,
    options=_QWEN3 | {"intermediate_size": 12288},
)
QWEN3_30B_A3B = Architecture(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    hidden=2048,
    layers=48,
    classes=151936,
    heads=32,
    key_heads=4,
    options=_QWEN3
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
)
QWEN35_4B = Architecture(
    "Qwen3.5-4B",
    "qwen3_5_text",
    hidden=2560,
    layers=32,
    classes=248320,
    heads=16,
    key_heads=4,
    options={
        "head_dim": 256,
        "intermediate_size": 9216,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": True,
    },
)
GEMMA3_1B = Architecture(
    "Gemma-3-1B",
    "gemma3_text",
    hidden=1152,
    layers=26,
    classes=262144,
    heads=4,
    key_heads=1,
    options={"head_dim": 256, "intermediate_size": 6912, "sliding_window": 512, "max_position_embeddings": 32768},
    full_attention_every=6,
)
QWEN3_VL_4B = replace(
    QWEN3_4B,
    name="Qwen3-VL-4B",
    model_type="qwen3_vl_text",
    options={
        "head_dim": 128,
        "intermediate_size": 9728,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    },
)
GEMMA4_E2B = Architecture(
    "Gemma-4-E2B",
    "gemma4_text",
    hidden=1536,
    layers=35,
    classes=262144,
    heads=8,
    key_heads=1,
    options={
        "head_dim": 256,
        "intermediate_size": 6144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    full_attention_every=5,
)
GPT_OSS_20B = Architecture(
    "GPT-OSS-20B",
    "gpt_oss",
    hidden=2880,
    layers=24,
    classes=201088,
    heads=64,
    key_heads=8,
    options={
        "head_dim": 64,
        "intermediate_size": 2880,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
    full_attention_every=2,
)
