"""Train a new Llama on a text under each FP8 recipe and in bf16, and print each run's loss on held-out text.

The runs share the GPU, each in a process of its own, so their times mean nothing.
"""

import argparse
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import rooftile
from rooftile import Fp8Recipe
from rooftile.runtime.devices import default_device, device_name

# A run's seed decides its first weights and the order of its text.
RUNS = {
    "bf16": (0, False),
    "bf16, another seed": (1, False),
    "tensor": (0, Fp8Recipe()),
    "tensor, bf16 weight gradient": (0, Fp8Recipe(weight_gradient="bf16")),
    "tensor, FP8 head": (0, Fp8Recipe(head=True)),
    "row": (0, Fp8Recipe("row")),
    "row, bf16 weight gradient": (0, Fp8Recipe("row", weight_gradient="bf16")),
}
CLASSES, PEAK_RATE, HELD_OUT_EVERY = 16384, 6e-4, 40


def windows_of(text, length):
    """Its tokens, by a byte-level BPE that is trained on it."""
    from tokenizers import ByteLevelBPETokenizer

    lines, tokenizer = text.splitlines(keepends=True), ByteLevelBPETokenizer()
    pieces = ["".join(lines[first : first + 1000]) for first in range(0, len(lines), 1000)]
    tokenizer.train_from_iterator(pieces, CLASSES, show_progress=False)
    tokens = torch.cat([torch.tensor(piece.ids) for piece in tokenizer.encode_batch(pieces)])
    return tokens[: len(tokens) // length * length].view(-1, length)


def rate_factor(step, steps):
    """Up for a tenth of the run, then down a cosine."""
    return min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)


def train(name, windows, args):
    from transformers import LlamaConfig, LlamaForCausalLM

    (seed, recipe), device = RUNS[name], default_device()
    held = torch.arange(len(windows)) % HELD_OUT_EVERY == 0
    held_out, seen = windows[held].to(device), windows[~held].to(device)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    with device:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, num_hidden_layers=args.layers, **sizes))
    report = rooftile.patch(model, fp8=recipe)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, steps=args.steps))
    epochs = math.ceil(args.steps * args.rows / len(seen))
    order = torch.cat([torch.randperm(len(seen)) for _ in range(epochs)]).to(device)

    def loss(tokens):
        with torch.autocast(device.type, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    for rows in order.split(args.rows)[: args.steps]:
        loss(seen[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(name, report, sep="\n", flush=True)
    model.eval()
    with torch.no_grad():
        total = sum(len(tokens) * loss(tokens) for tokens in held_out.split(args.rows))
    return {"held_out_loss": total.item() / len(held_out), "parameters": model.num_parameters()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--output", type=Path, default=Path("fp8-training.json"))
    for name, default in {"steps": 1000, "rows": 8, "length": 1024, "layers": 8, "processes": len(RUNS)}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    windows = windows_of(args.text.read_text("utf-8"), args.length)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        runs = dict(zip(RUNS, pool.map(partial(train, windows=windows, args=args), RUNS), strict=True))
    job = {name: vars(args)[name] for name in ("steps", "rows", "length", "layers")}
    job |= {"text": args.text.name, "tokens": windows.numel(), "device": device_name(default_device())}
    args.output.write_text(json.dumps(job | {"torch": torch.__version__, "runs": runs}, indent=1) + "\n")
    for name, run in runs.items():
        print(f"{run['held_out_loss']:.4f} {run['held_out_loss'] / runs['bf16']['held_out_loss'] - 1:+.2%} {name}")


if __name__ == "__main__":
    main()
