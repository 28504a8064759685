"""A benchmark run, and its JSON file. docs/commands.md describes the format."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from rooftile.bench.workload import Case

# Raise it only together with a migration in `load`: stored files must keep opening.
FORMAT_VERSION = 1
_PACKAGES = ("triton", "cuda-tile", "transformers", "liger-kernel", "cut-cross-entropy", "trl", "transformer-engine")


@dataclass(frozen=True)
class Timing:
    ms: float
    floor_ms: float
    peak_mib: float
    host_ms: float

    @property
    def ratio(self) -> float:
        return self.ms / self.floor_ms


@dataclass(frozen=True)
class Measurement:
    case: Case
    provider: str
    #: "ok", "unavailable", "failed" or "wrong". Only the first has timings, and the others have a reason.
    status: str
    reason: str = ""
    error: float | None = None
    forward: Timing | None = None
    forward_backward: Timing | None = None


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


def versions(rooftile_version: str) -> dict[str, str]:
    """Of everything installed that bears on a result."""
    found = {"rooftile": rooftile_version, "python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    return found | {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}


def save(run: Run, path: Path) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(run)}
    for row in content["measurements"]:
        row["case"] = row["case"]._asdict()
    # Renamed into place, so that an interrupted run leaves a whole file.
    partial = path.with_name(path.name + ".part")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Run:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        if version == FORMAT_VERSION:
            return Run(**content | {"measurements": [_measurement(**row) for row in content["measurements"]]})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a rooftile benchmark file") from error
    raise ValueError(f"{path} has format version {version}, and this rooftile reads {FORMAT_VERSION}: upgrade it")


def by_case(runs: list[Run]) -> dict[Case, list[tuple[str, Measurement]]]:
    """Each case's measurements, with a name that tells the provider and its run's tag."""
    cases: dict[Case, list[tuple[str, Measurement]]] = {}
    for number, run in enumerate(runs, 1):
        tag = run.tag or (str(number) if len(runs) > 1 else None)
        for row in run.measurements:
            cases.setdefault(row.case, []).append((f"{row.provider}@{tag}" if tag else row.provider, row))
    return cases


def _measurement(case: Any, forward: Any, forward_backward: Any, **rest: Any) -> Measurement:
    return Measurement(
        Case(**case | {"shape": tuple(case["shape"])}),
        forward=forward and Timing(**forward),
        forward_backward=forward_backward and Timing(**forward_backward),
        **rest,
    )
