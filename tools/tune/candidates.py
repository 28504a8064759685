"""A candidate is text that changes some of a family's tiles, such as `block=2048; warps=8` or `twice=(16384, 16)`."""

import ast
from contextlib import contextmanager, nullcontext
from typing import get_args
from unittest.mock import patch

from rooftile.ops import dispatch
from rooftile.runtime import devices, family


def changed(tiles, candidate):
    """Return `tiles` with the candidate's changes. A field with a tile for each head size gets the one tile for all."""
    for assignment in filter(str.strip, candidate.split(";")):
        field, text = map(str.strip, assignment.split("="))
        if field not in tiles._fields:
            raise ValueError(f"a candidate can set {', '.join(tiles._fields)}, got {field}")
        value, own, annotation = ast.literal_eval(text), getattr(tiles, field), type(tiles).__annotations__[field]
        if isinstance(value, tuple):
            value = next(kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "_fields"))(*value)
        tiles = tiles._replace(**{field: dict.fromkeys(own, value) if isinstance(own, dict) else value})
    return tiles


@contextmanager
def tried(op, backend, candidate):
    """Run the op's family under the candidate on this device, for the length of the block."""
    tuning, own = dispatch.OPS[op].family.tuning, devices.profile_for(devices.default_device())
    family._launcher.cache_clear()
    try:
        with patch.dict(getattr(tuning, backend), {own.name: changed(tuning.tiles(own, backend), candidate)}):
            yield
    finally:
        family._launcher.cache_clear()


@contextmanager
def candidate_of(op, provider):
    """Apply the candidate in a provider's name, as in `rooftile-triton@block=2048;warps=8`, and yield the bare name."""
    name, _, candidate = provider.partition("@")
    with tried(op, name.split("-")[1], candidate) if candidate else nullcontext():
        yield name
