"""What the layers of one checkpointed forward pass share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from rooftile.checkpointing.offload import Offloader


class Pass(NamedTuple):
    #: Whether its layers will run again in backward.
    replayed: bool
    offloader: Offloader


CURRENT: ContextVar[Pass | None] = ContextVar("pass", default=None)


@contextmanager
def started(replayed: bool) -> Iterator[None]:
    token = CURRENT.set(Pass(replayed, Offloader()))
    try:
        yield
    finally:
        CURRENT.reset(token)
