"""The model to train, with the function that turns a document into its tokens."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from rooftile.cli.arguments import UsageError, first_line
from rooftile.cli.compare.formats import Conversation, Document, Message

Tokenize = Callable[[Document], list[int]]

_CPU_LLAMA = {"vocab_size": 8192, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# In a narrower model, `patch` would find no layer that is large enough for FP8.
_CPU_FP8_LLAMA = _CPU_LLAMA | {"hidden_size": 512, "num_attention_heads": 8}
_GPU_LLAMA = {"vocab_size": 128256, "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}


def new_llama(on_cpu: bool, for_fp8: bool) -> tuple[Any, Tokenize]:
    """Build a small Llama and its tokenizer, with no download. The tokens are words, numbered as they first appear."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = _GPU_LLAMA if not on_cpu else _CPU_FP8_LLAMA if for_fp8 else _CPU_LLAMA
    config = LlamaConfig(**sizes, intermediate_size=4 * sizes["hidden_size"], max_position_embeddings=2**20)
    numbers: dict[str, int] = {}

    def tokenize(document: Document) -> list[int]:
        if not isinstance(document, str):
            document = _transcript(document)
        words = re.findall(r"[\u3000-\u9fff]|\w+|[^\w\s]|\n", document)
        return [numbers.setdefault(word, len(numbers) % config.vocab_size) for word in words]

    return LlamaForCausalLM(config), tokenize


def _transcript(conversation: Conversation) -> str:
    """Render the conversation as text, for a model that has no chat template."""

    def as_json(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""

    turns = (f"{x['role']}: {x.get('content') or ''}{as_json(x.get('tool_calls'))}\n" for x in conversation.messages)
    return as_json(conversation.tools) + "".join(turns)


def pretrained(name: str, dtype: torch.dtype) -> tuple[Any, Tokenize]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load --model {name}: {first_line(error)}") from error

    def tokenize(document: Document) -> list[int]:
        is_text = isinstance(document, str)
        text = document if isinstance(document, str) else _rendered(document, tokenizer, name)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the text holds half of a character, {text[error.start]!a}") from error
        return list(tokenizer(text, add_special_tokens=is_text, verbose=False)["input_ids"])

    return model, tokenize


def _rendered(conversation: Conversation, tokenizer: Any, name: str) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise UsageError(f"a conversation needs a chat template, and --model {name} has none")

    def render(messages: list[Message], tools: list[Any] | None) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))

    messages, tools, options = conversation
    try:
        text = render(messages, tools)
    except (TemplateError, TypeError, ValueError) as error:
        raise UsageError(f"the chat template of {name} refuses a row: {first_line(error)}") from error
    # If the template raises without the tools or their calls, then it does not ignore them.
    with suppress(TemplateError, TypeError, ValueError):
        if tools and text == render(messages, None):
            _warn_once(f"the chat template of {name} ignores `tools`, so they are not trained on")
        without_calls = [{key: x for key, x in message.items() if key != "tool_calls"} for message in messages]
        if any(message.get("tool_calls") for message in messages) and text == render(without_calls, tools):
            _warn_once(f"the chat template of {name} ignores `tool_calls`, so they are not trained on")
    return text


@cache
def _warn_once(message: str) -> None:
    print(f"rooftile: {message}", file=sys.stderr)
