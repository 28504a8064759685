"""Find where time and memory go. Nothing is checked here: `rooftile bench` does that. Each command has a --help.

kernels     lists the GPU time of some ops or training jobs, kernel by kernel
against     times this checkout against an earlier one
sweep       lists the shapes at which eager or compiled PyTorch beats a row op
sample      times a token of `sample` beside its floor and transformers' generation
optimizer   times each form of our AdamW beside its floor, PyTorch's and FlashOptim
matmul      times some cases or jobs with the matmuls in Gluon, and without
host        profiles the Python of a patched step, with no GPU
memory      counts the memory for each token at each level of checkpointing, with no GPU
"""

import argparse
import os
import sys
from importlib import import_module
from unittest.mock import patch

ON_THE_CPU = ["host", "memory"]
COMMANDS = ["kernels", "against", "sweep", "sample", "optimizer", "matmul", *ON_THE_CPU]


def new_parser(name, description):
    return argparse.ArgumentParser(f"python -m {name}", None, description, None, [], argparse.RawTextHelpFormatter)


def main(arguments):
    """Each command is a module with `configure(parser)` and `run(args)`, and only the chosen one is imported."""
    parser = new_parser("profiler", __doc__)
    parser.add_argument("command", choices=COMMANDS)
    name = parser.parse_args(arguments[:1]).command
    with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if name in ON_THE_CPU else {}):
        command = import_module(f"profiler.{name}")
        command.configure(parser := new_parser(f"profiler {name}", command.__doc__))
        return command.run(parser.parse_intermixed_args(arguments[1:]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
