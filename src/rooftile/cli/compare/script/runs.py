"""Start the two runs of a script, and put their records side by side."""

import argparse
import os
import pickle
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import rooftile
from rooftile.bench.training import Training
from rooftile.cli import switches
from rooftile.cli.arguments import UsageError
from rooftile.cli.compare.outcome import Comparison, Parting, default_tolerance
from rooftile.cli.compare.script.records import RECORD_FILE, REQUEST_FILE, Record, RecordedStep, ScriptRequest

_STDERR = 2


def compare(args: argparse.Namespace, console: Any) -> Comparison:
    if not Path(args.script).exists():
        raise UsageError(f"there is no script {args.script}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("--script compares runs of one process, so start it without a launcher")
    request = ScriptRequest(args.script, args.arguments, args.steps or 20, args.seed, None)
    plain, ours = _run("plain", request), _run("rooftile", request._replace(options=switches.options(args)))

    steps, command = min(len(plain.steps), len(ours.steps)), shlex.join([args.script, *args.arguments])
    job = plain.job | {"text": f"the data of {command}; {steps} steps", "rooftile": rooftile.__version__}
    settings = "script", "arguments", "fp8", "checkpoint", "memory_limit", "optimizer", "without", "seed"
    job |= {key: vars(args)[key] for key in settings}
    console.print(f"Script: {command}, {steps} steps of its {job['trainer']}")
    console.print(f"Model: {job['model']}, in {job['weights']}, {job['dtype']}")
    console.print(f"Device: {job['device']}")
    for note in plain.notes:
        console.print(note)
    if steps < request.steps:
        taken = f"{len(plain.steps)} plain, and {len(ours.steps)} under rooftile"
        console.print(f"The script's training ended before step {request.steps}. Steps taken: {taken}.")
    runs = {"plain": _training(plain, steps), "rooftile": _training(ours, steps)}
    tolerance = args.tolerance or default_tolerance(job["dtype"], bool(args.fp8))
    return Comparison(job, runs, tolerance, plain.on_cpu, _divergence(plain.steps, ours.steps))


def _run(name: str, request: ScriptRequest) -> Record:
    print(f"rooftile: starting the {name} run of {request.script}", file=sys.stderr, flush=True)
    # The hash seed fixes the order of sets. The other two silence a tracker that the script starts, and TRL's ping.
    variables = {"PYTHONHASHSEED": "0", **os.environ, "WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory(prefix="rooftile-compare-") as folder:
        Path(folder, REQUEST_FILE).write_bytes(pickle.dumps(request))
        # The script prints to standard error, which leaves standard output to the result.
        status = subprocess.run([sys.executable, "-m", __package__, folder], env=variables, stdout=_STDERR).returncode
        if Path(folder, RECORD_FILE).exists():
            record: Record = pickle.loads(Path(folder, RECORD_FILE).read_bytes())
        else:
            record = Record(failure=f"was killed by signal {-status}" if status < 0 else f"ended with status {status}")
    if record.failure:
        raise UsageError(f"in the {name} run, {request.script} {record.failure}")
    return record


def _training(record: Record, count: int) -> Training:
    steps, size = record.steps[:count], record.steps_per_round
    rounds = [steps[start : start + size] for start in range(0, count, size)]
    rates = [sum(step.tokens for step in each) / sum(step.seconds for step in each) for each in rounds]
    # The first round pays for compiling kernels and for starting the data loader.
    return Training([step.loss for step in steps], statistics.median(rates[1:] or rates), record.peak_bytes)


def _divergence(plain: list[RecordedStep], ours: list[RecordedStep]) -> Parting | None:
    for number, (expected, found) in enumerate(zip(plain, ours, strict=False), 1):
        if (expected.tokens, expected.checksum) != (found.tokens, found.checksum):
            return Parting(number, "the runs trained on different tokens, as sampling or unseeded data makes them")
        if expected.random:
            return Parting(number, "the model drew random numbers, as dropout does; turn that off for a verdict")
    return None
