"""Runs each task in a process of its own. Many may warm up side by side, and they take turns to be timed."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

from rooftile.bench import turns
from rooftile.bench.trainers.memory import MemoryClaims
from rooftile.bench.trainers.results import Row
from rooftile.bench.trainers.task import Task
from rooftile.bench.trainers.worker import DONE, READY

_SCRIPT = Path(__file__).with_name("start_worker.py")
_VARIABLES = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "PYTHONUNBUFFERED": "1"}
# Inductor and OpenMP would otherwise each use every core in every worker, and OpenMP's threads spin while they wait.
_ONE_CORE_EACH = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# A process that writes a checkpoint gets this much memory, which holds the largest model in bf16.
_WRITER_GIB = 12
_POLL_SECONDS = 0.2


@dataclass
class Schedule:
    workers: int
    memory: MemoryClaims
    logs: Path
    #: The function that gets each row as it comes, from several threads.
    keep: Callable[[Row], object]
    #: Set this to end the run with what it has.
    stop: threading.Event = field(default_factory=threading.Event)
    _writers: dict[Path, Future[Row | None]] = field(default_factory=dict)

    def run(self, tasks: list[Task]) -> None:
        """Write the models that are missing, and then start the tasks in order."""
        missing = {task.model: task for task in tasks if not task.model.exists()}
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(self.workers) as pool:
            groups = Path(scratch, "groups")
            groups.touch()
            try:
                for model, task in missing.items():
                    writer = replace(task, writes_model=True, gib=min(task.gib, _WRITER_GIB), paths=(), variables={})
                    self._writers[model] = pool.submit(self._attempt, writer, groups)
                for future in [pool.submit(self._measure, task, groups) for task in tasks]:
                    future.result()
            finally:
                self.stop.set()

    def _measure(self, task: Task, groups: Path) -> None:
        row = self._attempt(task, groups)
        if row and "out of memory" in row.reason.lower() and task.beside_others:
            # The memory that the task lacked may have been held by another process.
            self._attempt(replace(task, gib=2 * task.gib), groups)

    def _attempt(self, task: Task, groups: Path) -> Row | None:
        """Run the task in a new process, and return the last row that the process reported, if any."""
        if self.stop.is_set():
            return None
        row = None
        with ExitStack() as claim, self._worker(task, groups) as (process, connection):
            for message in self._messages(process, connection):
                if isinstance(message, Row):
                    # A row keeps its times if profiling then fails.
                    if row is None or message.status == "ok":
                        row = self._kept(task, message)
                elif failure := self._wait_for_model(task):
                    return self._kept(task, Row(*task.key, failure.status, f"no model was written: {failure.reason}"))
                else:
                    claim.enter_context(self.memory.claim(task.gib, -1 if task.writes_model else task.key.priority))
                    with suppress(ConnectionError):
                        connection.send(READY)
            done = task.writes_model and task.model.exists()
            if row is None and not done and not self.stop.is_set():
                row = self._kept(task, Row(*task.key, "failed", "its process crashed"))
        return row

    def _wait_for_model(self, task: Task) -> Row | None:
        """Returns the failure of the process that was to write the task's model, if it has failed."""
        writer = None if task.writes_model else self._writers.get(task.model)
        return writer.result() if writer else None

    def _kept(self, task: Task, row: Row) -> Row:
        if not task.writes_model:
            self.keep(row)
        return row

    def _messages(self, process: subprocess.Popen[bytes], connection: Connection) -> Iterator[object]:
        """Yields READY and rows, until the worker is done or dead or the run is stopped."""
        with suppress(EOFError, ConnectionError):
            while not self.stop.is_set():
                if connection.poll(_POLL_SECONDS):
                    if (message := connection.recv()) == DONE:
                        return
                    yield message
                elif process.poll() is not None:
                    return

    @contextmanager
    def _worker(self, task: Task, groups: Path) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
        """Run a worker during the block. It starts and ends between turns, so that no timing is disturbed."""
        connection, theirs = multiprocessing.Pipe()
        connection.send((task, groups))
        with theirs, (self.logs / f"{task.name}.log").open("a") as log, turns.between_turns(groups) as listed:
            process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, str(theirs.fileno())],
                # Some peers write their generated code into the working directory.
                cwd=tempfile.mkdtemp(dir=groups.parent),
                env=_environment(task),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
            listed.add(process.pid)
        try:
            yield process, connection
        finally:
            if self.stop.is_set() or process.poll() is not None:
                # The worker or its children may hold the turn, so they are killed before we wait for it.
                turns.send(signal.SIGKILL, [process.pid])
            with connection, turns.between_turns(groups) as listed:
                turns.send(signal.SIGKILL, [process.pid])
                process.wait()
                listed.remove(process.pid)
                # A process that died during its turn has left the others stopped.
                turns.send(signal.SIGCONT, listed)


def _environment(task: Task) -> dict[str, str]:
    inherited = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    limits = _ONE_CORE_EACH if task.beside_others else {}
    import_path = os.pathsep.join(map(str, [*task.paths, *inherited]))
    return {**limits, **os.environ, **_VARIABLES, "PYTHONPATH": import_path, **task.variables}
