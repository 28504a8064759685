"""Distil a random Llama into a narrower one, without holding either's logits. Needs transformers."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES, BATCH, LENGTH = 32, 8, 16


def llama(width):
    config = LlamaConfig(
        vocab_size=CLASSES, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=1, num_attention_heads=2
    )
    return LlamaForCausalLM(config).to(DEVICE)


def train(steps, beta=0.5):
    """Yield each step's divergence."""
    torch.manual_seed(0)
    student, teacher = llama(32), llama(64).requires_grad_(False).eval()
    # A new model's predictions are nearly uniform, which would leave nothing to learn.
    teacher.lm_head.weight.mul_(10)
    rooftile.patch(student)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2)
    for tokens in torch.randint(CLASSES, (steps, BATCH, LENGTH), device=DEVICE):
        hidden, teacher_hidden = (
            model.model(tokens, use_cache=False).last_hidden_state for model in (student, teacher)
        )
        loss = rooftile.linear_divergence(
            hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight, beta=beta
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--beta", type=float, default=0.5, help="0 is the forward KL, and 1 the reverse")
    args = parser.parse_args()
    for step, loss in enumerate(train(args.steps, args.beta), 1):
        print(f"step {step:3}  divergence {loss:.4f}")
