"""What a worker process is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from rooftile.bench.trainers.jobs import OURS, Key, TrainerJob
from rooftile.bench.trainers.results import TimedStep

_ROUNDS = 3


@dataclass(frozen=True)
class StepPlan:
    """After the warm-up come rounds of `timed` new batches, each followed by a repeat of its last, for profiling.

    Another round is run only while most of the timed steps have recompiled.
    """

    warm_up: int
    timed: int

    @property
    def length(self) -> int:
        return self.warm_up + _ROUNDS * (self.timed + 1)

    def is_timed(self, number: int) -> bool:
        return self.warm_up < number < self.length and (number - self.warm_up) % (self.timed + 1) != 0

    def seeds(self) -> list[int]:
        """The seed of each step's batch."""
        return [n if n <= self.warm_up or self.is_timed(n) else n - 1 for n in range(1, self.length + 1)]

    def is_enough(self, steps: list[TimedStep]) -> bool:
        clean = sum(not step.recompiled for step in steps)
        return 2 * clean >= self.timed or (clean > 0 and len(steps) == _ROUNDS * self.timed)


@dataclass(frozen=True)
class Task:
    key: Key
    job: TrainerJob
    plan: StepPlan
    device: torch.device
    #: The checkpoint's folder.
    model: Path
    #: The card's memory that is set aside for the process.
    gib: float
    profiled: bool = False
    beside_others: bool = False
    #: Folders that go first on the import path, and further environment variables.
    paths: tuple[Path, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    #: The callback's `memory_limit`, in GiB.
    limit_gib: float | None = None
    #: Whether to write the checkpoint, instead of training on it.
    writes_model: bool = False

    @property
    def is_ours(self) -> bool:
        return self.key.kind == OURS

    @property
    def name(self) -> str:
        return self.model.name if self.writes_model else "-".join(self.key)
