"""Train a model further on a text, in fp32, plain bf16 and each form of our AdamW, and print the held-out losses.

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
import transformers

import rooftile
from rooftile.runtime.devices import default_device, device_name

PYTORCH = partial(torch.optim.AdamW, fused=True)
# A run's seed decides the order of its text.
RUNS = {
    "fp32": (0, torch.float32, PYTORCH),
    "fp32, another seed": (1, torch.float32, PYTORCH),
    "bf16": (0, torch.bfloat16, PYTORCH),
    "compensated": (0, torch.bfloat16, rooftile.optim.AdamW),
    "stochastic": (0, torch.bfloat16, partial(rooftile.optim.AdamW, rounding="stochastic")),
    "compact": (0, torch.bfloat16, partial(rooftile.optim.AdamW, moment_bits=8)),
}
HELD_OUT_EVERY = 40


def train(name, windows, args):
    (seed, dtype, kind), device = RUNS[name], default_device()
    held = torch.arange(len(windows)) % HELD_OUT_EVERY == 0
    held_out, seen = windows[held].to(device), windows[~held].to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).train()
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.to(dtype)
    rooftile.patch(model, skip_eval_logits=True)
    optimizer = kind(model.parameters(), args.rate, weight_decay=0.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, args.steps)
    torch.manual_seed(seed)
    order = torch.cat([torch.randperm(len(seen)) for _ in range(math.ceil(args.steps * args.rows / len(seen)))])

    def loss(tokens):
        with torch.autocast(device.type, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    for rows in order.to(device).split(args.rows)[: args.steps]:
        loss(seen[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        return float(sum(len(tokens) * loss(tokens) for tokens in held_out.split(args.rows))) / len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("optimizer-training.json"))
    for name, default in {"steps": 1000, "rows": 8, "length": 512, "rate": 2e-5, "processes": len(RUNS)}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    args = parser.parse_args()
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8")).input_ids
    )
    windows = tokens[: len(tokens) // args.length * args.length].view(-1, args.length)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        losses = dict(zip(RUNS, pool.map(partial(train, windows=windows, args=args), RUNS), strict=True))
    job = {name: vars(args)[name] for name in ("model", "steps", "rows", "length", "rate")}
    job |= {"text": args.text.name, "tokens": windows.numel(), "device": device_name(default_device())}
    args.output.write_text(json.dumps(job | {"torch": torch.__version__, "held_out_losses": losses}, indent=1) + "\n")
    for name, loss in losses.items():
        print(f"{loss:.4f} {loss / losses['fp32'] - 1:+.2%} {name}")


if __name__ == "__main__":
    main()
