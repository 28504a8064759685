"""Teach a small Llama by DPO to prefer even tokens to odd ones. Needs transformers."""

import argparse
import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES, PAIRS, PROMPT, COMPLETION = 32, 8, 4, 8


def logprobs(model, tokens):
    """Return the log-probabilities of the completions' tokens, without holding all the logits."""
    hidden = model.model(tokens, use_cache=False).last_hidden_state
    return rooftile.linear_token_logprobs(hidden[:, PROMPT - 1 :], model.lm_head.weight, tokens[:, PROMPT:]).logprobs


def train(steps):
    """Yield each step's loss, and the share of pairs in which the chosen completion has the higher reward."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=CLASSES, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    policy = LlamaForCausalLM(config).to(DEVICE)
    reference = copy.deepcopy(policy).requires_grad_(False)
    rooftile.patch(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    mask = torch.ones(PAIRS, COMPLETION, device=DEVICE)
    for _ in range(steps):
        prompts = torch.randint(CLASSES, (PAIRS, PROMPT), device=DEVICE)
        even = 2 * torch.randint(CLASSES // 2, (PAIRS, COMPLETION), device=DEVICE)
        tokens = torch.cat([torch.cat([prompts, completions], 1) for completions in (even, even + 1)])
        chosen, rejected = logprobs(policy, tokens).chunk(2)
        ref_chosen, ref_rejected = logprobs(reference, tokens).chunk(2)
        result = rooftile.preference_loss(
            chosen, rejected, mask, mask, ref_chosen=ref_chosen, ref_rejected=ref_rejected
        )
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        yield result.loss.item(), (result.chosen_rewards > result.rejected_rewards).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    for step, (loss, accuracy) in enumerate(train(parser.parse_args().steps), 1):
        print(f"step {step:3}  loss {loss:.4f}  chosen ahead in {accuracy:.0%}")
