"""The model to train, with the function that turns a document into its tokens."""

import re
from collections.abc import Callable
from typing import Any

import torch

from rooftile.cli.arguments import UsageError, first_line
from rooftile.cli.compare.data import Document

Tokenize = Callable[[Document], list[int]]

_CPU_LLAMA = {"vocab_size": 8192, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# In a narrower model, `patch` would find no layer that is large enough for FP8.
_CPU_FP8_LLAMA = _CPU_LLAMA | {"hidden_size": 512, "num_attention_heads": 8}
_GPU_LLAMA = {"vocab_size": 128256, "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}


def new_llama(on_cpu: bool, for_fp8: bool) -> tuple[Any, Tokenize]:
    """It needs no download: its tokens are words, numbered as they first appear."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = _GPU_LLAMA if not on_cpu else _CPU_FP8_LLAMA if for_fp8 else _CPU_LLAMA
    config = LlamaConfig(**sizes, intermediate_size=4 * sizes["hidden_size"], max_position_embeddings=2**20)
    numbers: dict[str, int] = {}

    def tokenize(document: Document) -> list[int]:
        if not isinstance(document, str):
            document = "".join(f"{message['role']}: {message.get('content') or ''}\n" for message in document)
        words = re.findall(r"[\u3000-\u9fff]|\w+|[^\w\s]|\n", document)
        return [numbers.setdefault(word, len(numbers) % config.vocab_size) for word in words]

    return LlamaForCausalLM(config), tokenize


def pretrained(name: str, dtype: torch.dtype) -> tuple[Any, Tokenize]:
    from jinja2 import TemplateError
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load --model {name}: {first_line(error)}") from error

    def tokenize(document: Document) -> list[int]:
        if isinstance(document, str):
            return list(tokenizer(document, verbose=False)["input_ids"])
        if not tokenizer.chat_template:
            raise UsageError(f"`messages` need a chat template, and --model {name} has none")
        try:
            text = tokenizer.apply_chat_template(document, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise UsageError(f"the chat template of {name} refuses a row: {first_line(error)}") from error
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    return model, tokenize
