"""Count the memory that Qwen3-8B's layers take for each token under LoRA, at each level of checkpointing.

It needs no GPU. A model of a 32nd of the width runs on the CPU with every kernel's launch left out, so that it
allocates the tensors that a GPU would. The slope of the peak between two lengths is then scaled back up. What it cannot
see is the allocator's waste, and the workspace of a vendor's attention.
"""

from unittest.mock import patch

import numpy as np
import torch
import transformers

import rooftile
from rooftile.bench.timing import peak_memory
from rooftile.bench.training import with_lora
from rooftile.checkpointing import chunks, offload
from rooftile.runtime import backends
from rooftile.runtime.launch import Launcher

CPU, SHRINK, SHORT, LONG = torch.device("cpu"), 32, 512, 1024
SIZES = {"hidden_size": 4096 // SHRINK, "intermediate_size": 12288 // SHRINK}


def per_token(level, layers):
    # Four heads in place of 32, and a low rank, keep the small tensors in proportion.
    heads = {"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=8, num_hidden_layers=layers, **SIZES, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = with_lora(model, rank_pattern={".*": 1}).get_base_model().train()
    if level == "transformers'":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    rooftile.patch(model, checkpoint=None if level == "transformers'" else level, share_prefixes=False)

    def peak(length):
        # Two documents, so that our attention runs and not the CPU's, which has a large workspace.
        tokens = torch.arange(length)[None] % (length // 2)
        model.zero_grad()
        return peak_memory(lambda: model.model(tokens * 0, None, tokens, use_cache=False)[0].sum().backward(), CPU)

    return (peak(LONG) - peak(SHORT)) / (LONG - SHORT) * SHRINK


def uncounted_buffer(like):
    """Offloaded tensors go to NumPy's memory, which PyTorch's profiler does not count."""
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype)


def configure(parser):
    parser.add_argument("--layers", type=int, default=36, help="default: %(default)s")


def run(args):
    with (
        patch.object(Launcher, "launch", lambda *args, **constants: None),
        patch.object(backends, "is_interpreted", lambda name: True),
        patch.object(offload, "_host_buffer", uncounted_buffer),
        patch.object(chunks, "ELEMENTS", SHORT // 2 * SIZES["intermediate_size"]),
        rooftile.use_backend("triton"),
    ):
        for level in None, "mlp", "transformers'", "layers", "offload":
            print(f"{level!s:14}{per_token(level, args.layers) / 1e6:.3f} MB a token", flush=True)
