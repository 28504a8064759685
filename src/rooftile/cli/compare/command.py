"""The command's arguments, and the order of its work."""

import argparse
from pathlib import Path

from rooftile.cli import switches
from rooftile.cli.arguments import UsageError, encoding, integer, positive, require_extra, require_writable
from rooftile.cli.compare import own_loop
from rooftile.cli.compare.script import runs
from rooftile.ops.fp8 import scaling

_DTYPES = "float32", "bfloat16"
# A script chooses all of these for itself.
_NOT_WITH_SCRIPT = (
    *("model", "text", "data", "split", "packed", "encoding", "batch_size", "seq_len", "learning_rate"),
    *("dtype", "weights", "peer", "lora", "qlora"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, integer(1, own_loop.MAX_TOKENS)
    add("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal LM (default: a small new Llama)")
    sources = parser.add_mutually_exclusive_group().add_argument
    sources("--text", metavar="FILE", type=Path, help="what to train on (default: Python's own help topics)")
    sources(
        "--data", metavar="FILE_OR_NAME", help="a JSON, JSONL, CSV, Parquet or text file, or a Hugging Face data set"
    )
    add("--split", help="the split of --data (default: train)")
    add("--packed", action="store_true", help="pack the rows of --data end to end (default: pad them)")
    add("--encoding", type=encoding, help="the encoding of --text or --data (default: UTF-8)")
    add("--steps", type=count, help="default: 20, or 5 for --model on a CPU")
    add("--batch-size", type=count, help="default: 8, or 1 for --model or --fp8 on a CPU")
    add("--seq-len", type=count, help="default: 1024 on a GPU and 256 on a CPU, within the model's limit")
    add(
        "--learning-rate",
        type=positive,
        help="default: 1e-4, or 5e-4 on a CPU without --fp8; 2e-5 for --model; 2e-4 for adapters",
    )
    add("--dtype", choices=_DTYPES, help="default: bfloat16 autocast on a GPU, float32 on a CPU")
    add("--weights", choices=_DTYPES, help="default: float32, or --dtype under adapters")
    add("--tolerance", type=positive, help="relative loss gap allowed (default: 1e-3 float32, 1e-2 bfloat16, 3e-2 FP8)")
    add("--peer", action="append", choices=("liger", "compile"), default=[], help="one more column; repeatable")
    adapters = parser.add_mutually_exclusive_group().add_argument
    adapters("--lora", action="store_true", help="train adapters of rank 16 on every linear layer; needs peft")
    adapters("--qlora", action="store_true", help="the same on 4-bit weights; needs bitsandbytes too")
    add("--fp8", nargs="?", const="tensor", choices=scaling.BY_NAME, help="train rooftile's side in FP8")
    add("--seed", type=integer(-(2**63), 2**64 - 1), default=0, help="default: 0; a script's own seed wins")
    add("--output", type=Path, metavar="FILE", help="write the result as JSON, and a plot beside it")
    add("--script", metavar="FILE", help="run your own training script both ways, and stop its trainer after --steps")
    switches.configure(parser)
    add("arguments", metavar="ARGS", nargs="*", help="after --, the arguments of --script")


def run(args: argparse.Namespace) -> int:
    _check(args)
    from rich.console import Console

    console = Console(markup=False, highlight=False, soft_wrap=True)
    outcome = own_loop.compare(args, console) if args.script is None else runs.compare(args, console)
    outcome.show(console)
    if args.output:
        outcome.save(args.output)
        outcome.plot(_plot_path(args.output))
        console.print(f"Wrote {args.output} and {_plot_path(args.output)}")
    return outcome.status


def _check(args: argparse.Namespace) -> None:
    if args.script is None and args.arguments:
        raise UsageError(f"unexpected argument {args.arguments[0]}: to compare a script, write --script FILE -- ARGS")
    if args.script is None and args.optimizer:
        raise UsageError("--optimizer needs --script, since only a trainer's optimiser is replaced")
    flags = [f"--{name.replace('_', '-')}" for name in _NOT_WITH_SCRIPT if getattr(args, name)]
    if args.script is not None and flags:
        raise UsageError(f"{', '.join(flags)} cannot be used with --script. The script's own arguments go after --")
    extras = ["datasets", "trl"] * bool(args.data) + ["matplotlib"] * bool(args.output)
    require_extra("compare", "transformers", "rich", *extras)
    if args.output:
        require_writable(args.output)
        require_writable(_plot_path(args.output))


def _plot_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}-compare.png")
