"""Train one job with one provider in this process, and measure it."""

import hashlib
import platform
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch

import rooftile
from rooftile.bench import compiling, results
from rooftile.bench.trainers import inputs, providers
from rooftile.bench.trainers.jobs import OURS
from rooftile.bench.trainers.results import FirstStep, Row, TimedStep
from rooftile.bench.trainers.task import Task
from rooftile.bench.trainers.turn import Turn


def measure(task: Task, turn: Turn, wait_for_device: Callable[[], object], report: Callable[[Row], object]) -> None:
    """Train and measure the task. `report` gets its row once it is timed, and again once it is profiled."""
    start = turn.own_seconds()
    providers.import_libraries(task.job, task.key.kind, task.device)
    from rooftile.bench.trainers.clock import Clock

    if task.beside_others and task.device.type != "cpu":
        compiling.compile_candidates_in_threads()
    examples = [example for seed in task.plan.seeds() for example in inputs.examples(task.job, seed)]
    import_seconds = turn.own_seconds() - start
    wait_for_device()
    start = turn.own_seconds()
    if task.key.provider == OURS and task.beside_others and task.device.type == "cuda":
        # Without a fixed limit, our memory plan would depend on what the other processes happen to hold.
        total = torch.cuda.get_device_properties(task.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, task.gib * 2**30 / total), task.device)
    options = {} if task.limit_gib is None else {"memory_limit": int(task.limit_gib * 2**30)}
    trainer = providers.new_trainer(task.job, task.key.kind, task.model, task.device, examples, **options)
    print(f"Imported in {import_seconds:.1f} s, and loaded in {turn.own_seconds() - start:.1f} s")
    rows: list[Row] = []

    def report_times() -> None:
        logged = next(entry for entry in trainer.state.log_history if "loss" in entry)
        seconds = import_seconds + clock.first_step_end - start
        first = FirstStep(seconds, task.beside_others, float(logged["loss"]), float(logged["grad_norm"]))
        rows.append(_row(task, trainer, first, clock.steps))
        report(rows[0])

    clock = Clock(task, turn, report_times)
    trainer.add_callback(clock)
    try:
        trainer.train()
    finally:
        clock.stop()
    if not rows:
        report(Row(*task.key, "failed", f"it recompiled in all {len(clock.steps)} timed steps", steps=clock.steps))
    elif profile := clock.profile():
        report(replace(rows[0], profile=profile))


def _row(task: Task, trainer: Any, first: FirstStep, steps: list[TimedStep]) -> Row:
    ops, plan = providers.ops_and_plan(trainer) if task.is_ours else ([], "")
    if task.is_ours and not ops:
        return Row(*task.key, "failed", "none of our ops ran")
    trained: Counter[str] = Counter()
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            trained[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    peak_mib = None if task.device.type == "cpu" else torch.accelerator.max_memory_allocated(task.device) / 2**20
    host = hashlib.sha256(f"{platform.node()} {psutil.boot_time()}".encode()).hexdigest()[:8]
    versions = results.versions(rooftile.__version__)
    return Row(*task.key, "ok", "", host, versions, dict(trained), ops, first, list(steps), peak_mib, plan=plan)
