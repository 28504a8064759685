"""Run a training script unchanged, and patch each model that a Trainer takes."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

from wrapt import when_imported

from rooftile.cli import program, switches
from rooftile.cli.arguments import UsageError
from rooftile.ops.fp8 import scaling


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fp8", choices=scaling.BY_NAME, help="train in FP8, with one scale for each tensor or each row")
    switches.configure(parser)
    add("-m", dest="as_module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("command", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, and then its own arguments")


def run(args: argparse.Namespace) -> int:
    if not (command := args.command[args.command[:1] == ["--"] :]):
        raise UsageError("give a script: rooftile run train.py ARGS")
    name, *arguments = command
    if not (args.as_module or Path(name).exists()):
        raise UsageError(f"there is no script {name}. A launcher goes first: torchrun -m rooftile run train.py")
    trainers = patch_trainers(switches.options(args))
    try:
        (program.run_module if args.as_module else program.run_script)(name, arguments)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if not trainers:
        print("rooftile: no Trainer was built, so nothing was patched; call rooftile.patch(model)", file=sys.stderr)
    return 0


def patch_trainers(options: dict[str, Any]) -> list[type]:
    """Give our callback to each trainer that is built from now on. Return a list that collects their classes."""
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
