"""Train a small patched Llama to count, under FSDP2. It takes a GPU for each rank, or runs on the CPU.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import rooftile

CLASSES, LENGTH = 256, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps, ranks = parser.parse_args().steps, int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device.type, (ranks,))

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, **sizes)).to(device)
    report = rooftile.patch(model)
    for unit in *model.model.layers, model.lm_head, model:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if dist.get_rank() == 0:
        print(report)

    torch.manual_seed(dist.get_rank())
    for step in range(1, steps + 1):
        tokens = ((torch.randint(CLASSES, (8, 1)) + torch.arange(LENGTH)) % CLASSES).to(device)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {total.item() / ranks:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
