"""A process's turns. During a turn it times its steps, and the other processes are stopped."""

import time
from contextlib import ExitStack
from pathlib import Path

from rooftile.bench import turns


class Turn:
    def __init__(self, groups: Path) -> None:
        self._groups = groups
        # Every process adds the length of each of its turns to this file.
        self._lengths = groups.with_suffix(".seconds")
        self._lengths.touch()
        self._held = ExitStack()
        self._start: float | None = None
        self._own_turns = 0.0

    def take(self) -> None:
        if self._start is None:
            self._held.enter_context(turns.alone(self._groups))
            self._start = time.perf_counter()

    def give_up(self) -> None:
        if self._start is not None:
            seconds, self._start = time.perf_counter() - self._start, None
            self._own_turns += seconds
            with self._lengths.open("a") as file:
                print(seconds, file=file)
            self._held.close()
            print(f"Had the machine alone for {seconds:.2f} s")

    def own_seconds(self) -> float:
        """Read a clock that stands still during the turns of other processes."""
        return time.perf_counter() - sum(map(float, self._lengths.read_text().split())) + self._own_turns
