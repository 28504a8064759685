"""The flags that stand for keywords of `rooftile.patch` and of the callback, which `run` and `compare` share."""

import argparse
from typing import Any

from rooftile.integrations.transformers import checkpointing
from rooftile.runtime import memory

_PARTS: tuple[str, ...] = "head", "norm", "mlp", "rope", "attention", "unpad", "lora", "experts"
#: These are keywords of the callback alone.
FOR_TRAINERS = "merge_batches", "optimizer", "sampling"
_PARTS += "graphs", "share_prefixes", "checkpoint", *FOR_TRAINERS


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the shared flags. Each command adds its own `--fp8`, since only `compare` lets the value be left out."""
    add = parser.add_argument
    add("--checkpoint", choices=checkpointing.NOTES, help="save memory, as rooftile.patch does")
    add("--memory-limit", type=_size, metavar="SIZE", help="fill the device to this at most, such as 40GiB")
    add(
        "--optimizer", choices=["compensated", "compact"], help="keep bf16 weights' small updates; compact saves memory"
    )
    add("--without", action="append", choices=_PARTS, default=[], metavar="PART", help=f"one of {', '.join(_PARTS)}")


def options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for the flags that were given. Every other keyword keeps its default."""
    given = {name: x for name in ("fp8", "checkpoint", "memory_limit", "optimizer") if (x := getattr(args, name))}
    return {name: None if name == "checkpoint" else False for name in args.without} | given


def _size(text: str) -> int:
    try:
        return memory.as_bytes("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
