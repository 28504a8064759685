"""Capture a patched model's whole training step in a CUDA graph, so that the CPU launches it in one call.

The text is Python's own help topics, byte by byte. Needs transformers, peft and a GPU.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

BATCH, LENGTH, WARM_UP = 4, 256, 3


def train(steps, lora, graphed):
    """Return the losses, and the milliseconds per step."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).cuda()
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    rooftile.patch(model.train())
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, fused=True, capturable=True)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    batches = text[torch.randint(len(text) - LENGTH, (WARM_UP + steps, BATCH, 1)) + torch.arange(LENGTH)].cuda()
    # A graph reads the memory that it was captured with, so every batch is copied here.
    tokens = batches[0].clone()

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    # The first steps allocate the optimiser's state. They run on the stream that will be captured.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for batch in batches[:WARM_UP]:
            tokens.copy_(batch)
            step()
    torch.cuda.current_stream().wait_stream(stream)
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            loss = step()

    losses, start = [], time.perf_counter()
    for batch in batches[WARM_UP:]:
        tokens.copy_(batch)
        if graphed:
            graph.replay()
        losses.append(loss.clone() if graphed else step())
    return torch.stack(losses).tolist(), 1e3 * (time.perf_counter() - start) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lora", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    for graphed in False, True:
        losses, ms = train(args.steps, args.lora, graphed)
        print(f"{'captured' if graphed else 'eager':8}  loss {losses[0]:.3f} to {losses[-1]:.3f}  {ms:.1f} ms a step")
