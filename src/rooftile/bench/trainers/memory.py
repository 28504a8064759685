"""Shares a card's memory among processes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class MemoryClaims:
    """Grants any claim that fits, unless one with a lower priority number is waiting."""

    def __init__(self, gib: float) -> None:
        self._total = self._free = gib
        self._waiting: list[int] = []
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, gib: float, priority: int) -> Iterator[None]:
        gib = min(gib, self._total)
        with self._changed:
            self._waiting.append(priority)
            # The margin is for rounding, without which a claim of the whole card might never be met.
            self._changed.wait_for(lambda: gib <= self._free + 1e-6 and priority == min(self._waiting))
            self._waiting.remove(priority)
            self._free -= gib
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += gib
                self._changed.notify_all()
