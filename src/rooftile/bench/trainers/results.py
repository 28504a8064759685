"""A run of the trainers' benchmark. docs/benchmark.md describes its JSON file."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from rooftile.bench import results
from rooftile.bench.results import SMALLEST, KernelTime, require_figures
from rooftile.bench.trainers.jobs import JOBS, OURS, PLAIN, Key

BENCHMARK = "trainer"
#: The relative gap from the plain trainer's first loss above which a row is wrong.
LOSS_TOLERANCE = 3e-3


@dataclass(frozen=True)
class TimedStep:
    #: Steps are counted from 1. A step with a given number has the same batch for every provider.
    number: int
    ms: float
    recompiled: bool

    def __post_init__(self) -> None:
        require_figures(SMALLEST, number=self.number, ms=self.ms)


@dataclass(frozen=True)
class FirstStep:
    #: The time from the first import to the end of the step.
    seconds: float
    #: Whether other processes were warming up meanwhile.
    beside_others: bool
    loss: float
    grad_norm: float

    def __post_init__(self) -> None:
        require_figures(0, seconds=self.seconds, loss=abs(self.loss), grad_norm=self.grad_norm)


@dataclass(frozen=True)
class StepKernels:
    """The kernels of a step that repeats the batch of the timed step `number`."""

    number: int
    kernels: dict[str, KernelTime]


@dataclass(frozen=True)
class Row:
    job: str
    provider: str
    #: Each status but "ok" has a reason. An "unfinished" row was cut off or never began.
    status: Literal["ok", "unavailable", "failed", "unfinished"]
    reason: str = ""
    #: Rows with the same value were timed on one machine, with no restart between them.
    host: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    #: The count of the parameters that train, by dtype.
    trained: dict[str, int] = field(default_factory=dict)
    #: The ops of ours that ran.
    ops: list[str] = field(default_factory=list)
    first_step: FirstStep | None = None
    steps: list[TimedStep] = field(default_factory=list)
    peak_mib: float | None = None
    profile: StepKernels | None = None
    #: The memory plan of our last step, as `patch`'s report words it.
    plan: str = ""

    def __post_init__(self) -> None:
        require_figures(0, peak_mib=self.peak_mib or 0)
        if self.status == "ok" and not (self.first_step and self.clean_ms):
            raise ValueError('the status "ok" needs first_step, and a step that did not recompile')

    @property
    def key(self) -> Key:
        return Key(self.job, self.provider)

    @property
    def clean_ms(self) -> dict[int, float]:
        """The times of the steps that did not recompile, by number."""
        return {step.number: step.ms for step in self.steps if not step.recompiled}

    @property
    def ms(self) -> float:
        return statistics.median(self.clean_ms.values())

    @property
    def busy(self) -> float | None:
        """The share of a step in which the GPU runs a kernel."""
        if self.profile is None:
            return None
        kernel_ms = sum(kind.ms for kind in self.profile.kernels.values())
        return min(1.0, kernel_ms / self.clean_ms.get(self.profile.number, self.ms))

    def time_over(self, other: "Row") -> float:
        """Return this row's time divided by the other's, on the batches that both have timed if there are any."""
        ratios = [ms / other.clean_ms[number] for number, ms in self.clean_ms.items() if number in other.clean_ms]
        return statistics.median(ratios or [self.ms / other.ms])


@dataclass(frozen=True)
class TrainerRun:
    date: str
    device: str
    rows: list[Row]

    def by_job(self) -> dict[str, list[Row]]:
        jobs: dict[str, list[Row]] = {}
        for row in self.rows:
            jobs.setdefault(row.job, []).append(row)
        return jobs

    def finished(self, job: str, provider: str) -> Row | None:
        return next((row for row in self.rows if (row.key, row.status) == ((job, provider), "ok")), None)

    def loss_gap(self, row: Row) -> float | None:
        """The first loss's relative gap from the plain trainer's, for SFT.

        DPO's first loss is log 2 for any model, and GRPO's depends on what was sampled.
        """
        plain, job = self.finished(row.job, PLAIN), JOBS.get(row.job)
        if not (job and job.trainer == "SFT" and row.first_step and plain and plain.first_step):
            return None
        return abs(row.first_step.loss - plain.first_step.loss) / max(abs(plain.first_step.loss), SMALLEST)

    def problem(self, row: Row) -> str | None:
        """Return the reason why the row's times are not shown, or None if they are shown."""
        if row.status != "ok":
            return f"{row.status} ({row.reason})"
        if (gap := self.loss_gap(row) or 0) > LOSS_TOLERANCE:
            return f"wrong (its first loss is {gap:.2%} from the plain trainer's)"
        return None

    def caveats(self, row: Row) -> list[str]:
        """Return what a reader must know before comparing the row's times with the others of its job."""
        found = []
        if recompiled_ms := [step.ms for step in row.steps if step.recompiled]:
            found.append(results.recompiled(recompiled_ms))
        if (ours := self.finished(row.job, OURS)) and row.host != ours.host:
            found.append("timed on another host")
        if ours and row.trained != ours.trained:
            counts = (", ".join(f"{n:,} {dtype}" for dtype, n in x.trained.items()) for x in (row, ours))
            found.append("trains {} parameters, and rooftile {}".format(*counts))
        if row.job == "hybrid" and "fla-core" not in row.versions:
            found.append("ran without flash-linear-attention")
        return found


def save(run: TrainerRun, path: Path) -> None:
    results.write({"benchmark": BENCHMARK, **asdict(run)}, path)


def load(path: Path) -> TrainerRun:
    return results.read(path, TrainerRun)
