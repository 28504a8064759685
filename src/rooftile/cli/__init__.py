"""The `rooftile` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import rooftile
from rooftile.cli.arguments import UsageError

_COMMANDS = "run", "compare", "bench", "check", "info"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 1 if a measured result is wrong, or 2 if the command could not run."""
    parser = argparse.ArgumentParser(prog="rooftile", description=rooftile.__doc__)
    parser.add_argument("--version", action="version", version=rooftile.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    # If the arguments name a command, only that command's module is imported.
    for name in [x for x in _COMMANDS if x in argv[:1]] or _COMMANDS:
        module = import_module(f"rooftile.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"rooftile: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        # An interrupted script ends as it does under `python`, with a traceback that shows where it was.
        if argv[0] == "run":
            raise
        return 130
