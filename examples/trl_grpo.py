"""An ordinary TRL script: GRPO teaches a pretrained model to write in capitals. It prints the mean reward as it goes.

Run it with `python` and with `rooftile run`. It downloads the model.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

TOPICS = "the sea", "a dog", "winter", "bread", "music", "the moon", "a city", "trains", "a garden", "the rain"


def capitals(completions, **_):
    return [sum(map(str.isupper, text)) / max(1, len(text)) for text in completions]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="trainer_output")
args = parser.parse_args()

set_seed(args.seed)
GRPOTrainer(
    args.model,
    capitals,
    GRPOConfig(
        args.output,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_completion_length=12,
        learning_rate=5e-4,
        max_steps=args.steps,
        logging_steps=10,
        seed=args.seed,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list([{"prompt": f"A headline about {topic}:"} for topic in TOPICS]),
    peft_config=LoraConfig(r=16, target_modules="all-linear"),
).train()
