"""Train a small Llama twice from one seed, in bf16 and with its blocks' linear layers in FP8, and compare the losses.

The text is Python's own help topics, byte by byte. Needs transformers, and a GPU with FP8.
"""

import argparse
from pydoc_data.topics import topics
from statistics import mean

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

BATCH, LENGTH = 32, 255


def use_fp8(module):
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear):
            setattr(module, name, rooftile.nn.Fp8Linear.from_linear(child))
        else:
            use_fp8(child)


def train(steps, fp8):
    """Return each step's loss."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).cuda()
    if fp8:
        # The head is sensitive, and stays in bf16.
        use_fp8(model.model)
    text = torch.tensor(list("\n".join(topics.values()).encode())).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, cycle_momentum=False)
    losses = []
    for starts in torch.randint(len(text) - LENGTH, (steps, BATCH, 1)).cuda():
        tokens = text[starts + torch.arange(LENGTH, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def compare(steps):
    """Yield a step, and both runs' mean losses over the 50 steps up to it."""
    plain, fp8 = train(steps, False), train(steps, True)
    for start in range(0, steps, 50):
        yield min(steps, start + 50), mean(plain[start : start + 50]), mean(fp8[start : start + 50])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    for step, plain, fp8 in compare(steps):
        print(f"step {step:4}  bf16 {plain:.4f}  FP8 {fp8:.4f}  {fp8 / plain - 1:+.2%}")
