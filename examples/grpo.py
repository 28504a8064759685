"""Teach a small, randomly initialised Llama to count, by GRPO alone. It takes under a minute on a CPU.

A prompt is one digit. The right completion is the next three digits and then the end token. Needs transformers.
"""

import argparse
import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

END, CLASSES, LENGTH, GROUP = 10, 11, 4, 16


def hidden_states(model, prompts, completions):
    """Return hidden states for one position more than the completions have. rooftile leaves the last unused."""
    return model.model(torch.cat([prompts, completions], 1)).last_hidden_state


@torch.no_grad()
def sample(model, prompts):
    tokens = prompts
    for _ in range(LENGTH):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1].softmax(-1).multinomial(1)], 1)
    completions = tokens[:, 1:]
    ends = (completions == END).long()
    return completions, ends.cumsum(1) - ends == 0


@torch.no_grad()
def logprobs(model, prompts, completions):
    hidden = hidden_states(model, prompts, completions)
    return rooftile.linear_token_logprobs(hidden, model.lm_head.weight, completions).logprobs


def reward(prompts, completions, mask):
    """Return each completion's share of right tokens."""
    right = (prompts + torch.arange(1, LENGTH + 1, device=prompts.device)) % 10
    right[:, -1] = END
    return ((completions == right) & mask).float().mean(1)


def train(steps):
    """Yield each step's mean reward and last result."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    config = LlamaConfig(
        vocab_size=CLASSES, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).to(device)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    prompts = torch.arange(10, device=device).repeat_interleave(GROUP)[:, None]
    for _ in range(steps):
        completions, mask = sample(model, prompts)
        rewards = reward(prompts, completions, mask).view(-1, GROUP)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        old, ref = logprobs(model, prompts, completions), logprobs(reference, prompts, completions)
        # The second update is off-policy, so the ratio and its clip come into play.
        for _ in range(2):
            hidden = hidden_states(model, prompts, completions)
            result = rooftile.linear_grpo_loss(
                hidden,
                model.lm_head.weight,
                completions,
                advantages,
                mask,
                old_logprobs=old,
                ref_logprobs=ref,
                beta=0.05,
            )
            optimizer.zero_grad()
            result.loss.backward()
            optimizer.step()
        yield rewards.mean().item(), result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    for step, (mean_reward, result) in enumerate(train(parser.parse_args().steps), 1):
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  reward {mean_reward:.2f}  KL {result.kl:.2f}  clipped {result.clip_ratio:.0%}")
