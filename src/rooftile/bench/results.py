"""A benchmark run, and its JSON file. docs/benchmark.md describes the format."""

import codecs
import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from rooftile.bench.workload import Case

T = TypeVar("T")

# Raise this number only together with a migration in `read`, because stored files must keep opening.
FORMAT_VERSION = 1
_PACKAGES = (
    *("triton", "cuda-tile", "transformers", "peft"),
    *("liger-kernel", "cut-cross-entropy", "trl", "transformer-engine", "torchao"),
    *("bitsandbytes", "fla-core", "unsloth"),
)
# No real figure comes near these, and beyond them ratios and plots overflow.
SMALLEST, _LARGEST = 1e-30, 1e30


def require_figures(least: float, **figures: float) -> None:
    for name, value in figures.items():
        if not least <= value <= _LARGEST:
            raise ValueError(f"{name} cannot be {value}")


@dataclass(frozen=True)
class Timing:
    ms: float
    floor_ms: float
    peak_mib: float
    host_ms: float

    def __post_init__(self) -> None:
        require_figures(SMALLEST, ms=self.ms, floor_ms=self.floor_ms)
        require_figures(0, peak_mib=self.peak_mib, host_ms=self.host_ms)

    @property
    def ratio(self) -> float:
        return self.ms / self.floor_ms


@dataclass(frozen=True)
class KernelTime:
    ms: float
    launches: int

    def __post_init__(self) -> None:
        require_figures(0, ms=self.ms, launches=self.launches)


@dataclass(frozen=True)
class StepDetails:
    """The figures of a training step other than its timing."""

    first_ms: float
    #: The GPU time of each kind of kernel. It is empty on a CPU.
    kernels: dict[str, KernelTime]
    #: The times of the steps that recompiled, which the timing leaves out.
    recompiled_ms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_figures(SMALLEST, first_ms=self.first_ms)
        for ms in self.recompiled_ms:
            require_figures(0, recompiled_ms=ms)


@dataclass(frozen=True)
class Measurement:
    case: Case
    provider: str
    #: Only an "ok" row has timings, and every other row has a reason.
    status: Literal["ok", "unavailable", "failed", "wrong"]
    reason: str = ""
    error: float | None = None
    forward: Timing | None = None
    forward_backward: Timing | None = None
    step: StepDetails | None = None

    def __post_init__(self) -> None:
        require_figures(0, error=self.error or 0)


@dataclass(frozen=True)
class Run:
    date: str
    tag: str | None
    device: str
    profile: str
    versions: dict[str, str]
    bytes_per_s: float
    flops_per_s: float
    measurements: list[Measurement] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_figures(SMALLEST, bytes_per_s=self.bytes_per_s, flops_per_s=self.flops_per_s)
        for number, row in enumerate(self.measurements):
            if problem := _impossibility(row):
                raise ValueError(f"measurements.{number}: {problem}")


@dataclass(frozen=True)
class _Header:
    format_version: int
    #: Only the trainers' files have this key.
    benchmark: str = "ops"

    def __post_init__(self) -> None:
        require_figures(1, format_version=self.format_version)


def _impossibility(row: Measurement) -> str | None:
    # A plot's file is named after the op.
    if not row.case.op.isidentifier():
        return f"op cannot be {row.case.op!r}"
    if min(row.case.shape, default=0) < 1:
        return f"shape cannot be {list(row.case.shape)}"
    if (row.status == "ok") != bool(row.forward or row.forward_backward):
        return 'there must be a timing if the status is "ok", and else none'
    if row.step and not row.forward_backward:
        return "step needs forward_backward"
    return None


def versions(rooftile_version: str) -> dict[str, str]:
    """Return the version of each installed package that affects a result."""
    found = {"rooftile": rooftile_version, "python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    # The first copy on the import path is the one that runs.
    return found | {name: first.version for name in _PACKAGES for first in islice(metadata.distributions(name=name), 1)}


def recompiled(ms: list[float]) -> str:
    return (
        f"recompiled in {len(ms)} step{'s' * (len(ms) > 1)} of {sum(ms) / 1e3:.1f} s in all, which its time leaves out"
    )


def save(run: Run, path: Path) -> None:
    content = asdict(run)
    for row in content["measurements"]:
        if row["step"] is None:
            del row["step"]
        elif not row["step"]["recompiled_ms"]:
            del row["step"]["recompiled_ms"]
    write(content, path)


def write(content: dict[str, Any], path: Path) -> None:
    # The file is written under another name and then renamed, so that an interrupted run leaves a whole file.
    partial = path.with_name(path.name + ".part")
    partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Run:
    return read(path, Run)


def benchmark_of(path: Path) -> str:
    return read(path, _Header).benchmark


def read(path: Path, record: type[T]) -> T:
    """Read a result file, and ignore its unknown keys. Any other flaw raises a ValueError of one line."""
    from pydantic import TypeAdapter, ValidationError

    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        version = TypeAdapter(_Header).validate_json(content, strict=True).format_version
        if version == FORMAT_VERSION:
            return TypeAdapter(record).validate_json(content, strict=True)
    except ValidationError as error:
        flaw = error.errors()[0]
        words = f"{'.'.join(map(str, flaw['loc']))}: {flaw.get('ctx', {}).get('error', flaw['msg'])}".lstrip(": ")
        raise ValueError(f"{path} is not a rooftile benchmark file: {' '.join(words.split())}") from error
    raise ValueError(f"{path} has format version {version}, and this rooftile reads {FORMAT_VERSION}: upgrade it")


def by_case(runs: list[Run]) -> dict[Case, list[tuple[str, Measurement]]]:
    """Group the measurements by case, and name each one after its provider and its run's tag."""
    cases: dict[Case, list[tuple[str, Measurement]]] = {}
    for number, run in enumerate(runs, 1):
        tag = run.tag or (str(number) if len(runs) > 1 else None)
        for row in run.measurements:
            cases.setdefault(row.case, []).append((f"{row.provider}@{tag}" if tag else row.provider, row))
    return cases
