"""`rooftile compare` without `--script`: train copies of one model on the same batches, in this process."""

import argparse
import copy
import gc
from functools import partial
from pathlib import Path
from typing import Any

import torch

import rooftile
from rooftile.bench import training
from rooftile.bench.training import Batch, Training
from rooftile.bench.workload import Function, Unavailable
from rooftile.cli import switches
from rooftile.cli.arguments import UsageError, checked_device, require_extra
from rooftile.cli.compare import batches, models
from rooftile.cli.compare.data import Data
from rooftile.cli.compare.outcome import Comparison, default_tolerance
from rooftile.cli.compare.text import read_text
from rooftile.runtime.devices import device_name, fp8_formats

# All the batches are held at once.
MAX_TOKENS = 2**31


def compare(args: argparse.Namespace, console: Any) -> Comparison:
    device = checked_device()
    on_cpu = device.type == "cpu"
    _check(args, device)
    _fill_in_defaults(args, on_cpu)
    options = {name: value for name, value in switches.options(args).items() if name not in switches.FOR_TRAINERS}
    ours = partial(training.patched, **options)
    ways: dict[str, Function] = {"plain": training.unchanged, "rooftile": ours}
    ways |= {name: _peer(name, on_cpu, lengths_vary=bool(args.data and not args.packed)) for name in args.peer}
    torch.manual_seed(args.seed)
    weights = getattr(torch, args.weights)
    model, tokenize = models.pretrained(args.model, weights) if args.model else models.new_llama(on_cpu, bool(args.fp8))
    steps, source = _batches(args, model, tokenize, on_cpu)
    steps = [{name: x.to(device) for name, x in batch.items()} for batch in steps]

    name, backend = args.model or "a new Llama", rooftile.backend_for("linear_cross_entropy", device)
    console.print(f"Model: {name}, {model.num_parameters() / 1e6:.1f}M parameters in {args.weights}, {args.dtype}")
    console.print(f"Text: {source}")
    console.print(f"Device: {device_name(device)}, on rooftile's {backend} back end")
    job = {"model": name, "text": source, "device": device_name(device), "rooftile": rooftile.__version__}
    job |= {key: vars(args)[key] for key in ("dtype", "weights", "lora", "qlora", "fp8", "learning_rate", "seed")}
    job |= {"checkpoint": args.checkpoint, "memory_limit": args.memory_limit, "without": args.without}
    return Comparison(job, _train_each_way(args, ways, model, steps, console), args.tolerance, on_cpu)


def _check(args: argparse.Namespace, device: torch.device) -> None:
    require_extra("lora", *["peft"] * (args.lora or args.qlora), *["bitsandbytes"] * args.qlora)
    if args.fp8 and not fp8_formats(device):
        raise UsageError(f"--fp8 needs a device that has FP8, and {device_name(device)} has none")
    if (args.packed or args.split) and not args.data:
        raise UsageError("--packed and --split need --data")
    if (args.weights, args.dtype) == ("bfloat16", "float32"):
        raise UsageError("--weights bfloat16 cannot be trained with --dtype float32")


def _fill_in_defaults(args: argparse.Namespace, on_cpu: bool) -> None:
    adapters, smallest = args.lora or args.qlora, on_cpu and not args.fp8
    args.dtype = args.dtype or ("float32" if on_cpu and args.weights != "bfloat16" else "bfloat16")
    # Frozen weights need no fp32 copy.
    args.weights = args.weights or (args.dtype if adapters else "float32")
    args.learning_rate = args.learning_rate or (
        2e-4 if adapters else 2e-5 if args.model else 5e-4 if smallest else 1e-4
    )
    args.tolerance = args.tolerance or default_tolerance(args.dtype, bool(args.fp8))
    args.encoding = args.encoding or "utf-8"
    args.steps = args.steps or (5 if on_cpu and args.model else 20)
    args.batch_size = args.batch_size or (1 if on_cpu and (args.model or args.fp8) else 8)


def _peer(name: str, on_cpu: bool, lengths_vary: bool) -> Any:
    if name == "compile":
        return partial(training.compiled, dynamic=lengths_vary)
    if on_cpu:
        raise UsageError("--peer liger needs a GPU")
    try:
        return training.liger()
    except Unavailable as error:
        raise UsageError("--peer liger needs Liger: pip install liger-kernel") from error


def _batches(args: argparse.Namespace, model: Any, tokenize: models.Tokenize, on_cpu: bool) -> tuple[list[Batch], str]:
    """Return a batch for each step, and a description of the data."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
    if args.seq_len and not 2 <= args.seq_len <= limit:
        raise UsageError(f"--seq-len must be from 2 to {limit} for this model, got {args.seq_len}")
    shape = batches.RunShape(args.steps, args.batch_size, min(args.seq_len or (256 if on_cpu else 1024), limit))
    if args.data:
        data = Data(args.data, args.split or "train", args.encoding, tokenize)
        steps = (batches.packed if args.packed else batches.padded)(data.documents(), _held(shape))
        padding = 1 - sum(map(training.real_tokens, steps)) / sum(batch["input_ids"].numel() for batch in steps)
        source = f"{args.data} (rows read: {data.account()}), " + (
            "packed" if args.packed else f"{padding:.0%} padding"
        )
    else:
        text, source = _text(args.text, args.encoding)
        if len(tokens := tokenize(text)) < 2:
            raise UsageError(f"the text must have at least 2 tokens, got {len(tokens)}")
        steps = batches.windows(tokens, _held(shape._replace(length=min(shape.length, len(tokens)))))
        source += f", {len(tokens)} tokens"
    longest = max(batch["input_ids"].shape[1] for batch in steps)
    return steps, f"{source}; {shape.steps} steps of {shape.rows} x {longest}"


def _held(shape: batches.RunShape) -> batches.RunShape:
    steps, rows, length = shape
    if steps * rows * length > MAX_TOKENS:
        raise UsageError(
            f"{steps} steps of {rows} x {length} exceed {MAX_TOKENS} tokens: lower --steps or --batch-size"
        )
    return shape


def _text(path: Path | None, encoding: str) -> tuple[str, str]:
    """Return the text, and a description of its source."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()), "Python's help topics"
    return read_text(path, encoding), f"{path} (read as {encoding})"


def _train_each_way(
    args: argparse.Namespace, ways: dict[str, Function], model: Any, steps: list[Batch], console: Any
) -> dict[str, Training]:
    from rich.console import Console
    from rich.progress import Progress

    runs, device = {}, steps[0]["input_ids"].device
    with Progress(console=Console(stderr=True), transient=True) as progress:
        advance = partial(progress.advance, progress.add_task("Training", total=len(ways) * len(steps)))
        for name, speed_up in ways.items():
            try:
                twin = _prepared(copy.deepcopy(model).to(device), args)
                with speed_up(twin) as report:
                    torch.manual_seed(args.seed)
                    runs[name] = training.train(twin, steps, args.learning_rate, getattr(torch, args.dtype), advance)
                    if report:
                        console.print(report)
                del twin
                # A patched model refers to itself.
                gc.collect()
            except RuntimeError as error:
                # The CPU's allocator has no exception of its own.
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
                raise UsageError("out of memory: lower --batch-size or --seq-len") from error
    return runs


def _prepared(model: Any, args: argparse.Namespace) -> Any:
    """Cast the model's weights to `--weights`, and add adapters if they are asked for."""
    # `model.to` would round RoPE's frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, args.weights))
    if not (args.lora or args.qlora):
        return model
    torch.manual_seed(args.seed)
    return training.with_lora(training.in_four_bits(model, getattr(torch, args.dtype)) if args.qlora else model)
