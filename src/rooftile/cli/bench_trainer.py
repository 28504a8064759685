"""`rooftile bench trainer`: its own flags, and the run that they describe."""

import argparse
import math
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from rooftile.bench.trainers import results
from rooftile.bench.trainers.jobs import JOBS, OURS, PROVIDERS, Key
from rooftile.bench.trainers.memory import MemoryClaims
from rooftile.bench.trainers.results import Row, TrainerRun
from rooftile.bench.trainers.task import StepPlan, Task
from rooftile.cli.arguments import UsageError, checked_device, integer, positive, require_extra, require_writable
from rooftile.runtime import devices

T = TypeVar("T")

#: The flags that only this benchmark takes, and those that it does not take.
OWN_FLAGS: tuple[str, ...] = (
    "row",
    "path",
    "env",
    "reserve",
    "limit",
    "no_profile",
    "steps",
    "warm_up",
    "workers",
    "deadline",
)
OWN_FLAGS += "models", "resume"
_OTHER_FLAGS = "shape", "dtype", "tag"
_WARM_UP_STEPS = 2
# The rest of the card is left for the processes that are waiting to load.
_MEMORY_SHARE = 0.95


def configure(parser: argparse.ArgumentParser) -> None:
    description = "ROWS is a job, a provider or JOB:PROVIDER, with wildcards. The flags that take it are repeatable."
    add = parser.add_argument_group("for trainer alone", description).add_argument
    add("--row", action="append", metavar="ROWS", help="only these")
    add(
        "--path",
        action="append",
        type=_path,
        metavar="ROWS=DIR",
        help="import from here first; rooftile@LABEL=SRC adds a column",
    )
    add("--env", action="append", type=_variable, metavar="ROWS=NAME=VALUE", help="set an environment variable")
    add("--reserve", action="append", type=_gib, metavar="ROWS=GIB", help="the card's memory to set aside for each")
    add(
        "--limit", action="append", type=_gib, metavar="ROWS=GIB", help="our memory_limit; rooftile@LABEL adds a column"
    )
    add("--no-profile", action="append", metavar="ROWS", help="leave out the step that finds how busy the GPU is")
    add("--steps", type=integer(1, 1000), help="timed steps (default: 1 to 5, by the job)")
    add("--warm-up", type=integer(1, 1000), metavar="STEPS", help=f"steps before those (default: {_WARM_UP_STEPS})")
    add("--workers", type=integer(1, 256), help="processes that warm up side by side (default: 1)")
    add("--deadline", type=positive, metavar="SECONDS", help="stop then, with the rows that are done")
    add("--models", type=Path, metavar="DIR", help="keep the models here for later runs (default: a temporary folder)")
    add("--resume", action="store_true", default=None, help="leave out the rows that --output has timed already")


def measure(args: argparse.Namespace, path: Path) -> TrainerRun:
    """Run the chosen rows and save them to `path`. Rows already in that file stay, unless this run replaces them."""
    from rooftile.bench.trainers.schedule import Schedule

    start = time.perf_counter()
    for flag in _OTHER_FLAGS:
        if getattr(args, flag):
            raise UsageError(f"trainer does not take --{flag}")
    require_extra("bench", "pydantic")
    device, keys = checked_device(), _chosen(args)
    require_writable(path)
    logs = path.with_name(f"{path.stem}-logs")
    for folder in filter(None, [logs, args.models]):
        require_writable(folder / "any")
    device_name, date = devices.device_name(device), datetime.now(UTC).isoformat(timespec="seconds")
    rows = _earlier_rows(path, device_name)
    keys = [key for key in keys if not (args.resume and key in rows and rows[key].status == "ok")]
    rows = {key: Row(*key, "unfinished", "the run was stopped first") for key in keys} | rows
    saving = threading.Lock()

    def save() -> TrainerRun:
        run = TrainerRun(date, device_name, [rows[key] for key in sorted(rows, key=_table_order)])
        results.save(run, path)
        return run

    def keep(row: Row) -> None:
        with saving:
            # A peer that is missing from this run does not erase its earlier times.
            if (row.status, rows[row.key].status) != ("unavailable", "ok"):
                rows[row.key] = row
            outcome = save().problem(row) or (f"busy {row.busy:.0%}" if row.profile else f"{row.ms:.0f} ms")
            print(f"{time.perf_counter() - start:4.0f} s  {row.key}: {outcome}", file=sys.stderr)

    save()
    schedule = Schedule(args.workers or 1, MemoryClaims(_usable_gib(device)), logs, keep)
    deadline = threading.Timer(min(args.deadline or math.inf, threading.TIMEOUT_MAX), schedule.stop.set)
    with tempfile.TemporaryDirectory() as temporary:
        models = (args.models or Path(temporary)).absolute()
        tasks = [_task(key, args, device, models, len(keys)) for key in sorted(keys, key=_start_order)]
        deadline.start()
        try:
            schedule.run(tasks)
        finally:
            deadline.cancel()
    return save()


def _chosen(args: argparse.Namespace) -> list[Key]:
    columns = [rows for rows, _ in (*(args.path or ()), *(args.limit or ()))]
    labelled = {rows.rpartition(":")[2] for rows in columns if re.fullmatch(r"(.*:)?\w+@[\w.-]+", rows)}
    for name in labelled:
        if name.partition("@")[0] not in PROVIDERS:
            raise UsageError(f"the column {name} must begin with one of {', '.join(PROVIDERS)}")
    names = [*PROVIDERS, *sorted(labelled)]
    keys = [Key(job, name) for job in JOBS for name in names]
    keys = [key for key in keys if key.provider in PROVIDERS or _matches(key, [x for x in columns if "@" in x])]
    settings = {"--path": args.path, "--env": args.env, "--reserve": args.reserve, "--limit": args.limit}
    patterns = {flag: [rows for rows, _ in given or ()] for flag, given in settings.items()}
    for flag, given in (patterns | {"--row": args.row, "--no-profile": args.no_profile}).items():
        for pattern in given or ():
            if not any(_matches(key, [pattern]) for key in keys):
                raise UsageError(
                    f"{flag} {pattern} matches no job of {', '.join(JOBS)} or provider of {', '.join(names)}"
                )
    for job in set(args.variant or ()).difference(JOBS):
        raise UsageError(f"--variant must be one of {', '.join(JOBS)}, got {job}")
    for pattern in args.provider or ():
        if not any(fnmatch(name, pattern) for name in names):
            raise UsageError(f"--provider {pattern} matches none of {', '.join(names)}")
    keys = [key for key in keys if key.job in (args.variant or JOBS) and _matches(key, args.row or "*")]
    keys = [key for key in keys if any(fnmatch(key.provider, pattern) for pattern in args.provider or "*")]
    if not keys:
        raise UsageError("no row matches all of --row, --variant and --provider")
    for key in keys:
        has_checkout = any((folder / "rooftile/__init__.py").exists() for folder in _values(key, args.path))
        if key.kind == OURS and key.provider != OURS and not (has_checkout or _values(key, args.limit)):
            raise UsageError(f"--path for {key} must name a folder that holds the package rooftile")
    return keys


def _task(key: Key, args: argparse.Namespace, device: torch.device, models: Path, row_count: int) -> Task:
    on_cpu = device.type == "cpu"
    job = JOBS[key.job].tiny() if on_cpu else JOBS[key.job]
    limit = [None, *_values(key, args.limit)][-1]
    return Task(
        key,
        job,
        StepPlan(args.warm_up or _WARM_UP_STEPS, args.steps or job.timed_steps),
        device,
        models / job.model_name,
        gib=[limit or (job.our_gib if key.provider == OURS else job.gib), *_values(key, args.reserve)][-1],
        profiled=not on_cpu and not _matches(key, args.no_profile or ()),
        beside_others=min(args.workers or 1, row_count) > 1,
        paths=tuple(_values(key, args.path)),
        variables=dict(_values(key, args.env)),
        limit_gib=limit,
    )


def _earlier_rows(path: Path, device_name: str) -> dict[Key, Row]:
    if not path.exists():
        return {}
    try:
        earlier = results.load(path)
    except ValueError as error:
        raise UsageError(f"--output must be a new file or one of trainer's, and {error}") from error
    if earlier.device != device_name:
        raise UsageError(f"{path} has results from {earlier.device}, and this is {device_name}")
    return {row.key: row for row in earlier.rows}


def _usable_gib(device: torch.device) -> float:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available) / 2**30
    return _MEMORY_SHARE * int(torch.get_device_module(device).get_device_properties(device).total_memory) / 2**30


def _start_order(key: Key) -> tuple[int, bool]:
    """Among rows of one priority, those that take longest to warm up start first."""
    return key.priority, key.job not in ("hybrid", "grpo")


def _table_order(key: Key) -> tuple[int, int, Key]:
    """Return a row's sort key. Jobs and providers that only a later release knows come last."""
    return [*JOBS, key.job].index(key.job), [*PROVIDERS, key.kind].index(key.kind), key


def _matches(key: Key, patterns: Iterable[str]) -> bool:
    return any(fnmatch(str(key) if ":" in pattern else name, pattern) for pattern in patterns for name in key)


def _values(key: Key, settings: list[tuple[str, T]] | None) -> list[T]:
    return [value for pattern, value in settings or () if _matches(key, [pattern])]


def _split(text: str, form: str) -> list[str]:
    parts = text.split("=", form.count("="))
    if len(parts) <= form.count("=") or not all(parts[:2]):
        raise argparse.ArgumentTypeError(f"must be {form}, got {text}")
    return parts


def _path(text: str) -> tuple[str, Path]:
    rows, folder = _split(text, "ROWS=DIR")
    if not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a folder")
    return rows, Path(folder).absolute()


def _variable(text: str) -> tuple[str, tuple[str, str]]:
    rows, name, value = _split(text, "ROWS=NAME=VALUE")
    return rows, (name, value)


def _gib(text: str) -> tuple[str, float]:
    rows, gib = _split(text, "ROWS=GIB")
    return rows, positive(gib)
