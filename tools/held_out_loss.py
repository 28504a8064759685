"""Train a model on a text in several ways, and print each run's loss on the part of the text that was held out.

    python tools/held_out_loss.py fp8 TEXT          # a new Llama, in bf16 and under each FP8 recipe
    python tools/held_out_loss.py optimizer TEXT    # a trained model, in fp32, plain bf16 and each form of our AdamW

The runs share the GPU, each in a process of its own, so their times mean nothing.
"""

import argparse
import json
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import rooftile
from rooftile import Fp8Recipe
from rooftile.runtime.devices import default_device, device_name

CLASSES, HELD_OUT_EVERY = 16384, 40
LLAMA_SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
PYTORCH_ADAMW = partial(torch.optim.AdamW, fused=True)


class Run(NamedTuple):
    #: The seed decides the order of the text, and a new model's first weights.
    seed: int = 0
    fp8: Fp8Recipe | bool = False
    dtype: torch.dtype = torch.float32
    optimizer: Callable = PYTORCH_ADAMW


class Experiment(NamedTuple):
    #: The others are compared with the first.
    runs: dict[str, Run]
    #: The command line's options, with their defaults. The result file records them.
    options: dict[str, object]
    #: `tokenize(text, args)` returns the text's tokens.
    tokenize: Callable
    #: `prepare(run, args, device)` returns the model, its optimiser and the schedule of the learning rate.
    prepare: Callable


def tokens_by_a_new_bpe(text, args):
    from tokenizers import ByteLevelBPETokenizer

    lines, tokenizer = text.splitlines(keepends=True), ByteLevelBPETokenizer()
    pieces = ["".join(lines[first : first + 1000]) for first in range(0, len(lines), 1000)]
    tokenizer.train_from_iterator(pieces, CLASSES, show_progress=False)
    return [token for piece in tokenizer.encode_batch(pieces) for token in piece.ids]


def new_llama(run, args, device):
    """The learning rate rises for a tenth of the run, and then falls along a cosine."""
    with device:
        config = transformers.LlamaConfig(vocab_size=CLASSES, num_hidden_layers=args.layers, **LLAMA_SIZES)
        model = transformers.LlamaForCausalLM(config)
    optimizer = run.optimizer(model.parameters(), args.rate, (0.9, 0.95), weight_decay=0.1)

    def factor(step):
        return min(10 * (step + 1) / args.steps, (1 + math.cos(math.pi * step / args.steps)) / 2)

    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def tokens_of_the_model(text, args):
    return transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids


def trained_model(run, args, device):
    """Every run starts from the same bf16 weights. Buffers keep their dtype."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).train()
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.to(run.dtype)
    optimizer = run.optimizer(model.parameters(), args.rate, weight_decay=0.0)
    return model, optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, args.steps)


EXPERIMENTS = {
    "fp8": Experiment(
        {
            "bf16": Run(),
            "bf16, another seed": Run(seed=1),
            "tensor": Run(fp8=Fp8Recipe()),
            "tensor, bf16 weight gradient": Run(fp8=Fp8Recipe(weight_gradient="bf16")),
            "tensor, FP8 head": Run(fp8=Fp8Recipe(head=True)),
            "row": Run(fp8=Fp8Recipe("row")),
            "row, bf16 weight gradient": Run(fp8=Fp8Recipe("row", weight_gradient="bf16")),
        },
        {"steps": 1000, "rows": 8, "length": 1024, "layers": 8, "rate": 6e-4},
        tokens_by_a_new_bpe,
        new_llama,
    ),
    "optimizer": Experiment(
        {
            "fp32": Run(),
            "fp32, another seed": Run(seed=1),
            "bf16": Run(dtype=torch.bfloat16),
            "compensated": Run(dtype=torch.bfloat16, optimizer=rooftile.optim.AdamW),
            "stochastic": Run(dtype=torch.bfloat16, optimizer=partial(rooftile.optim.AdamW, rounding="stochastic")),
            "compact": Run(dtype=torch.bfloat16, optimizer=partial(rooftile.optim.AdamW, moment_bits=8)),
        },
        {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 1000, "rows": 8, "length": 512, "rate": 2e-5},
        tokens_of_the_model,
        trained_model,
    ),
}


def train(name, windows, args):
    experiment, device = EXPERIMENTS[args.experiment], default_device()
    run, held = experiment.runs[name], torch.arange(len(windows)) % HELD_OUT_EVERY == 0
    held_out, seen = windows[held].to(device), windows[~held].to(device)
    torch.manual_seed(run.seed)
    model, optimizer, schedule = experiment.prepare(run, args, device)
    report = rooftile.patch(model, fp8=run.fp8)
    shuffler, epochs = torch.Generator().manual_seed(run.seed), math.ceil(args.steps * args.rows / len(seen))
    order = torch.cat([torch.randperm(len(seen), generator=shuffler) for _ in range(epochs)]).to(device)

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


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="experiment", required=True)
    for name, experiment in EXPERIMENTS.items():
        add = commands.add_parser(name).add_argument
        add("text", type=Path, help="a file in UTF-8")
        add("--output", type=Path, default=Path(f"{name}-training.json"), help="default: %(default)s")
        for option, default in (experiment.options | {"processes": len(experiment.runs)}).items():
            add(f"--{option}", type=type(default), default=default, help="default: %(default)s")
    return parser.parse_args(arguments)


def main(arguments=None):
    args = parse(arguments)
    experiment = EXPERIMENTS[args.experiment]
    tokens = torch.tensor(experiment.tokenize(args.text.read_text("utf-8"), args))
    windows = tokens[: len(tokens) // args.length * args.length].view(-1, args.length)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(partial(train, windows=windows, args=args), experiment.runs))
    runs = dict(zip(experiment.runs, results, strict=True))
    job = {option: vars(args)[option] for option in experiment.options}
    job |= {"text": args.text.name, "tokens": windows.numel(), "device": device_name(default_device())}
    args.output.write_text(json.dumps(job | {"torch": torch.__version__, "runs": runs}, indent=1) + "\n")
    for name, run in runs.items():
        print(f"{run['held_out_loss']:.4f} {run['held_out_loss'] / results[0]['held_out_loss'] - 1:+.2%} {name}")


if __name__ == "__main__":
    main()
