"""Run a training script unchanged, and patch each model that a Trainer takes."""

import argparse
import functools
import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Any

from rooftile.cli.arguments import UsageError
from rooftile.integrations.transformers import checkpointing
from rooftile.ops.fp8 import scaling

_PARTS = "head", "norm", "mlp", "rope", "attention", "unpad", "lora", "experts"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fp8", choices=scaling.BY_NAME, help="train in FP8, with one scale for each tensor or each row")
    add("--checkpoint", choices=checkpointing.NOTES, help="save memory, as rooftile.patch does")
    add("--without", action="append", choices=_PARTS, default=[], metavar="PART", help=f"one of {', '.join(_PARTS)}")
    add("-m", dest="as_module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("command", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, and then its own arguments")


def run(args: argparse.Namespace) -> int:
    if not args.command:
        raise UsageError("give a script: rooftile run train.py ARGS")
    options = dict.fromkeys(args.without, False) | {"fp8": args.fp8 or False, "checkpoint": args.checkpoint}
    trainers = _watch_trainers(options)
    sys.argv = args.command
    try:
        (_run_module if args.as_module else _run_script)(args.command[0])
    except SystemExit as leaving:
        if leaving.code:
            raise
    if not trainers:
        print("rooftile: no Trainer was built, so nothing was patched; call rooftile.patch(model)", file=sys.stderr)
    return 0


def _run_module(name: str) -> None:
    sys.path[0] = str(Path.cwd())
    package = name.split(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise UsageError(f"there is no module {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(name: str) -> None:
    if not (path := Path(name)).is_file():
        raise UsageError(f"there is no script {path}. A launcher goes first: torchrun -m rooftile run train.py")
    sys.path[0] = str(path.resolve().parent)
    runpy.run_path(name, run_name="__main__")


def _watch_trainers(options: dict[str, Any]) -> list[type]:
    """The list gains the class of each trainer that is built."""
    from wrapt import when_imported

    seen: list[type] = []

    # The script imports transformers when it is ready to, since it may first set variables that transformers reads.
    @when_imported("transformers.trainer")
    def wrap(module: Any) -> None:
        build = module.Trainer.__init__

        @functools.wraps(build)
        def build_and_patch(trainer: Any, *args: Any, **kwargs: Any) -> None:
            from rooftile.integrations.trainer import RooftileCallback

            build(trainer, *args, **kwargs)
            RooftileCallback(**options).attach(trainer)
            seen.append(type(trainer))

        module.Trainer.__init__ = build_and_patch

    return seen
