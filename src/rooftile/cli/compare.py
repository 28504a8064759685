"""Train a causal LM twice from one seed, plain and under `rooftile.patch`, and compare loss, speed and memory."""

import argparse
import copy
import gc
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rooftile
from rooftile.bench import training
from rooftile.bench.training import Training
from rooftile.bench.workload import Function, Unavailable
from rooftile.cli.arguments import UsageError, checked_device, integer, positive, require_extra
from rooftile.cli.text import read_text
from rooftile.ops.fp8 import scaling
from rooftile.runtime.devices import device_name, fp8_formats

# The largest gap between two losses, as a share of the plain one (or of 1, if that is less).
_TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-2}
_FP8_TOLERANCE = 3e-2
# All the batches are held at once.
_MAX_TOKENS = 2**31
_CPU_LLAMA = {"vocab_size": 8192, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# In a narrower model, `patch` would find no layer that is large enough for FP8.
_CPU_FP8_LLAMA = _CPU_LLAMA | {"hidden_size": 512, "num_attention_heads": 8}
_GPU_LLAMA = {"vocab_size": 128256, "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}


def configure(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, integer(1, _MAX_TOKENS)
    add("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal LM (default: a small new Llama)")
    add("--text", metavar="FILE", type=Path, help="what to train on (default: Python's own help topics)")
    add("--encoding", help="the text's encoding (default: detected)")
    add("--steps", type=count, help="default: 20, or 5 for --model on a CPU")
    add("--batch-size", type=count, help="default: 8, or 1 for --model or --fp8 on a CPU")
    add("--seq-len", type=count, help="default: 1024 on a GPU and 256 on a CPU, within the model's limit")
    add(
        "--learning-rate",
        type=positive,
        help="default: 1e-4, or 5e-4 on a CPU without --fp8; 2e-5 for --model; 2e-4 for adapters",
    )
    add("--dtype", choices=_TOLERANCE, help="default: bfloat16 autocast on a GPU, float32 on a CPU")
    add("--tolerance", type=positive, help="relative loss gap allowed (default: 1e-3 float32, 1e-2 bfloat16, 3e-2 FP8)")
    add("--peer", action="append", choices=("liger", "compile"), default=[], help="one more column; repeatable")
    adapters = parser.add_mutually_exclusive_group().add_argument
    adapters("--lora", action="store_true", help="train adapters of rank 16 on every linear layer; needs peft")
    adapters("--qlora", action="store_true", help="the same on 4-bit weights; needs bitsandbytes too")
    add("--fp8", nargs="?", const="tensor", choices=scaling.BY_NAME, help="train rooftile's side in FP8")
    add("--seed", type=integer(-(2**63), 2**64 - 1), default=0)


def run(args: argparse.Namespace) -> int:
    require_extra("compare", "transformers", "rich", "charset_normalizer")
    require_extra("lora", *["peft"] * (args.lora or args.qlora), *["bitsandbytes"] * args.qlora)
    from rich.console import Console
    from rich.progress import Progress

    device = checked_device()
    on_cpu = device.type == "cpu"
    dtype = args.dtype or ("float32" if on_cpu else "bfloat16")
    if args.fp8 and not fp8_formats(device):
        raise UsageError(f"--fp8 needs a device that has FP8, and {device_name(device)} has none")
    ours = partial(training.patched, fp8=args.fp8 or False)
    ways: dict[str, Function] = {"plain": training.unchanged, "rooftile": ours}
    ways |= {name: _peer(name, on_cpu) for name in args.peer}
    sizes = _GPU_LLAMA if not on_cpu else _CPU_FP8_LLAMA if args.fp8 else _CPU_LLAMA
    text, source = _text(args.text, args.encoding)
    torch.manual_seed(args.seed)
    model, tokens = _pretrained(args.model, text) if args.model else _new_llama(sizes, text)
    batches = _batches(args, model, tokens, on_cpu).to(device)

    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"Model: {args.model or 'a new Llama'}, {model.num_parameters() / 1e6:.1f}M parameters, {dtype}")
    console.print(
        f"Text: {source}, {len(tokens)} tokens; {len(batches)} steps of {batches.shape[1]} x {batches.shape[2]}"
    )
    backend = rooftile.backend_for("linear_cross_entropy", device)
    console.print(f"Device: {device_name(device)}, on rooftile's {backend} back end")
    usual_rate = 2e-4 if args.lora or args.qlora else 2e-5 if args.model else 5e-4 if sizes is _CPU_LLAMA else 1e-4
    learning_rate = args.learning_rate or usual_rate
    runs = {}
    with Progress(console=Console(stderr=True), transient=True) as progress:
        advance = partial(progress.advance, progress.add_task("Training", total=len(ways) * len(batches)))
        for name, speed_up in ways.items():
            try:
                twin = _prepared(copy.deepcopy(model).to(device), args, getattr(torch, dtype))
                with speed_up(twin) as report:
                    if report:
                        console.print(report)
                    torch.manual_seed(args.seed)
                    runs[name] = training.train(twin, batches, learning_rate, getattr(torch, dtype), advance)
                del twin
                # A patched model refers to itself.
                gc.collect()
            except RuntimeError as error:
                # The CPU's allocator has no exception of its own.
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
                raise UsageError("out of memory: lower --batch-size or --seq-len") from error
    return _report(console, runs, args.tolerance or (_FP8_TOLERANCE if args.fp8 else _TOLERANCE[dtype]))


def _prepared(model: Any, args: argparse.Namespace, dtype: torch.dtype) -> Any:
    """With adapters, if they are asked for. The frozen weights then need no fp32 copy."""
    if not (args.lora or args.qlora):
        return model
    torch.manual_seed(args.seed)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return training.with_lora(training.in_four_bits(model, dtype) if args.qlora else model)


def _peer(name: str, on_cpu: bool) -> Any:
    if name == "compile":
        return training.compiled
    if on_cpu:
        raise UsageError("--peer liger needs a GPU")
    try:
        return training.liger()
    except Unavailable as error:
        raise UsageError("--peer liger needs Liger: pip install liger-kernel") from error


def _text(path: Path | None, encoding: str | None) -> tuple[str, str]:
    """The text, and where it is from."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()), "Python's help topics"
    text, encoding = read_text(path, encoding)
    return text, f"{path} (read as {encoding})"


def _new_llama(sizes: dict[str, int], text: str) -> tuple[Any, list[int]]:
    """It needs no download: its tokens are the text's words, ranked by frequency."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**sizes, intermediate_size=4 * sizes["hidden_size"], max_position_embeddings=2**20)
    words = re.findall(r"[\u3000-\u9fff]|\w+|[^\w\s]|\n", text)
    rank = {word: min(i, config.vocab_size - 1) for i, (word, _) in enumerate(Counter(words).most_common())}
    return LlamaForCausalLM(config), [rank[word] for word in words]


def _pretrained(name: str, text: str) -> tuple[Any, list[int]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load --model {name}: {str(error).strip().splitlines()[0]}") from error
    return model, tokens


def _batches(args: argparse.Namespace, model: Any, tokens: list[int], on_cpu: bool) -> Tensor:
    """Windows of the text at random places, as (steps, batch, length)."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(tokens)
    if args.seq_len and not 2 <= args.seq_len <= limit:
        raise UsageError(f"--seq-len must be from 2 to {limit} for this model, got {args.seq_len}")
    if len(tokens) < 2:
        raise UsageError(f"the text must have at least 2 tokens, got {len(tokens)}")
    length = min(args.seq_len or (256 if on_cpu else 1024), limit, len(tokens))
    steps, size = (5, 1) if on_cpu and args.model else (20, 1 if on_cpu and args.fp8 else 8)
    steps, size = args.steps or steps, args.batch_size or size
    if steps * size * length > _MAX_TOKENS:
        raise UsageError(
            f"{steps} steps of {size} x {length} exceed {_MAX_TOKENS} tokens: lower --steps or --batch-size"
        )
    starts = torch.randint(len(tokens) - length + 1, (steps, size, 1))
    return torch.tensor(tokens)[starts + torch.arange(length)]


def _report(console: Any, runs: dict[str, Training], tolerance: float) -> int:
    from rich.table import Column, Table

    plain, fused, *peers = runs.values()
    losses = torch.tensor([plain.losses, fused.losses], dtype=torch.float64)
    gaps = (losses[0] - losses[1]).abs()
    relative = (gaps / losses[0].abs().clamp_min(1)).max().item()
    table = Table(
        *(Column(name, justify="right") for name in ("step", "plain", "rooftile", "gap", *list(runs)[2:])), "", box=None
    )
    bars = (30 * losses[1] / losses[1].max()).nan_to_num().round().int()
    for step in torch.linspace(0, len(gaps) - 1, min(len(gaps), 20)).round().int().tolist():
        cells = f"{plain.losses[step]:.5f}", f"{fused.losses[step]:.5f}", f"{gaps[step]:.1e}"
        table.add_row(str(step + 1), *cells, *(f"{run.losses[step]:.5f}" for run in peers), "#" * int(bars[step]))
    table.add_row()
    for title, values in (
        ("tokens/s", [run.tokens_per_s for run in runs.values()]),
        ("peak MiB", [run.peak_bytes / 2**20 for run in runs.values()]),
    ):
        figures = [f"{value:.0f}" for value in values]
        table.add_row(title, *figures[:2], f"{values[1] / values[0]:.2f}x", *figures[2:])
    console.print(table)
    # A NaN compares false, and so counts as parting.
    match = relative <= tolerance
    verdict = "The losses match" if match else "THE LOSSES PART"
    console.print(f"{verdict}: largest gap {gaps.max():.1e}, relative {relative:.1e}, allowed {tolerance:g}")
    return 0 if match else 1
