"""Train a causal LM twice from one seed, plain and under `rooftile.patch`, and compare loss, speed and memory."""

from rooftile.cli.compare.command import configure, run

__all__ = ["configure", "run"]
