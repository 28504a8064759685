"""An ordinary TRL script, which does not mention rooftile: LoRA on short rows, 2 at a time and 4 batches a step.

    python examples/sft.py                       as it is
    rooftile run examples/sft.py                 the same, through rooftile
    rooftile compare --script examples/sft.py    both, side by side

It downloads nothing unless you name a model. Its own is a Qwen3 with random weights, and its text is Python's help.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config
from trl import SFTConfig, SFTTrainer

TEXT = " ".join(topics.values())
ON_GPU = torch.cuda.is_available()
IN_BF16 = ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPE = torch.bfloat16 if IN_BF16 else torch.float32


def new_model():
    """Build Qwen3-4B's shape on a card of over 20 GiB, Qwen3-0.6B's on a smaller one, and a tiny one on a CPU."""
    if not ON_GPU:
        classes, hidden, inner, layers, heads, key_heads = 8192, 128, 384, 2, 2, 1
    elif IN_BF16 and torch.cuda.mem_get_info()[1] > 20 * 2**30:
        classes, hidden, inner, layers, heads, key_heads = 151936, 2560, 9728, 36, 32, 8
    else:
        classes, hidden, inner, layers, heads, key_heads = 151936, 1024, 3072, 28, 16, 8
    config = Qwen3Config(
        vocab_size=classes,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
    )
    with torch.device("cuda" if ON_GPU else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def new_tokenizer():
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.train_from_iterator([TEXT], trainers.WordLevelTrainer(vocab_size=8192, special_tokens=[*special.values()]))
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def passages(count):
    """Yield prompts of about 60 words, each with the 140 or so that follow it."""
    words, generator = TEXT.split(), random.Random(0)
    for _ in range(count):
        prompt, answer = (1 + int(median * generator.lognormvariate(0, 0.6)) for median in (60, 140))
        cut = generator.randrange(prompt, len(words) - answer)
        yield {"prompt": " ".join(words[cut - prompt : cut]), "completion": " " + " ".join(words[cut : cut + answer])}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", help="a Hugging Face causal LM, by its name or folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="trainer_output", help="the folder for the adapters")
args = parser.parse_args()

SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPE) if args.model else new_model(),
    SFTConfig(
        args.output,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        learning_rate=2e-4 if ON_GPU or args.model else 3e-3,
        max_steps=args.steps,
        bf16=IN_BF16,
    ),
    train_dataset=Dataset.from_list([*passages(8 * args.steps)]),
    processing_class=AutoTokenizer.from_pretrained(args.model) if args.model else new_tokenizer(),
    peft_config=LoraConfig(r=16, target_modules="all-linear"),
).train()
