import json
import math
import runpy
import statistics
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from harness import DEVICE

import rooftile
from rooftile.bench.results import KernelTime
from rooftile.bench.trainers import inputs, providers, results
from rooftile.bench.trainers.jobs import JOBS, Key
from rooftile.bench.trainers.measure import measure
from rooftile.bench.trainers.memory import MemoryClaims
from rooftile.bench.trainers.results import FirstStep, Row, StepKernels, TimedStep, TrainerRun
from rooftile.bench.trainers.task import StepPlan, Task
from rooftile.bench.trainers.turn import Turn
from rooftile.cli import main

ROOT = Path(__file__).parents[2]
QUICK_JOBS = "sft-lora", "dpo", "grpo"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def train(models, tmp_path, monkeypatch):
    """Measure one row on a tiny model, in this process."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "groups").touch()

    def run(name, provider, timed=1):
        job, rows = JOBS[name].tiny(), []
        task = Task(Key(name, provider), job, StepPlan(1, timed), DEVICE, models / job.model_name, 1)
        if not task.model.exists():
            inputs.write_model(job, DEVICE, task.model)
        # Triton's interpreter is too slow for so many steps, and on a GPU each new kernel would count as a recompile.
        with rooftile.use_backend("torch"):
            measure(task, Turn(tmp_path / "groups"), lambda: None, rows.append)
        return rows[-1]

    yield run
    rooftile.unpatch_trl()


@pytest.fixture
def change_trainer(monkeypatch):
    """Return a function that registers a change to make to each new trainer."""

    def install(change, new_trainer=providers.new_trainer):
        def changed(*args):
            change(trainer := new_trainer(*args))
            return trainer

        monkeypatch.setattr(providers, "new_trainer", changed)

    return install


@pytest.fixture
def bench(tmp_path):
    """Run the command, and return its status and the rows of its file."""

    def run(*arguments):
        status = main(
            ["bench", "trainer", "--steps", "1", "--output", str(tmp_path / "run.json"), *map(str, arguments)]
        )
        return status, {str(row.key): row for row in results.load(tmp_path / "run.json").rows}

    return run


def timed(provider, *ms, job="sft-lora", loss=12.0, **fields):
    """Build a row whose steps take these times. A negative time is that of a step that recompiled."""
    steps = [TimedStep(number, abs(x), x < 0) for number, x in enumerate(ms, 3)]
    return Row(job, provider, "ok", first_step=FirstStep(41.0, True, loss, 1.5), steps=steps, **fields)


def lengths(job, steps):
    return [x["labels"].count(-100) for seed in range(steps) for x in inputs.examples(job, seed)]


@pytest.mark.parametrize("job", [x if x in QUICK_JOBS else pytest.param(x, marks=pytest.mark.slow) for x in JOBS])
def test_each_job_trains_as_the_plain_trainer_does(train, job):
    plain, ours = train(job, "plain"), train(job, "rooftile")
    run = TrainerRun("today", "cpu", [plain, ours])
    assert [run.problem(plain), run.problem(ours)] == [None, None]
    assert (run.loss_gap(ours) is None) == (job in ("dpo", "grpo"))
    assert "rms_norm" in ours.ops and not plain.ops
    assert ours.trained == plain.trained
    assert [step.number for step in ours.steps] == [2]
    assert ours.first_step.grad_norm == pytest.approx(plain.first_step.grad_norm, rel=0.3)


def test_our_row_fails_if_our_code_did_not_run(train, monkeypatch):
    monkeypatch.setattr(providers, "ops_and_plan", lambda trainer: ([], ""))
    assert train("sft-small", "rooftile").reason == "none of our ops ran"


@pytest.mark.parametrize(
    ("recompiling", "expected"),
    [({3}, {2: False, 3: True}), ({2, 3}, {2: True, 3: True, 5: False, 6: False})],
    ids=["one step", "a whole round"],
)
def test_steps_that_recompile_are_set_apart(train, change_trainer, recompiling, expected):
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)

    def recompile(trainer):
        def hook(*_):
            if (number := trainer.state.global_step + 1) in recompiling:
                double(torch.ones(number))

        trainer.model.register_forward_pre_hook(hook)

    change_trainer(recompile)
    assert {step.number: step.recompiled for step in train("sft-small", "plain", timed=2).steps} == expected


def test_providers_get_the_same_new_batches(train, change_trainer):
    seen = []

    def record(trainer):
        seen.append(batches := [])
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: batches.append([row["input_ids"] for row in rows]) or collate(rows)

    change_trainer(record)
    for provider in "plain", "rooftile":
        train("sft-small", provider, timed=2)
    expected = [[x["input_ids"] for x in inputs.examples(JOBS["sft-small"].tiny(), seed)] for seed in (1, 2, 3)]
    assert seen[0][:3] == seen[1][:3] == expected
    assert expected[0] != expected[1] != expected[2]


def test_the_profiled_step_repeats_the_last_timed_batch():
    plan = StepPlan(warm_up=2, timed=2)
    assert plan.seeds() == [1, 2, 3, 4, 4, 6, 7, 7, 9, 10, 10]
    assert [number for number in range(1, 14) if plan.is_timed(number)] == [3, 4, 6, 7, 9, 10]


def test_lengths_are_log_normal_and_cut():
    short = lengths(JOBS["sft-lora"], 50)
    assert statistics.median(short) == pytest.approx(60, abs=2)
    assert statistics.stdev(map(math.log, short)) == pytest.approx(0.6, abs=0.03)
    assert max(lengths(JOBS["sft-long"], 20)) == 1000


@pytest.mark.parametrize(
    ("job", "billions"), [("sft-lora", 4.02), ("sft-full", 1.72), ("hybrid", 4.21), ("gemma4", 4.63), ("vision", 4.44)]
)
def test_the_sizes_of_the_models(job, billions):
    with torch.device("meta"):
        model = inputs.auto_class(JOBS[job]).from_config(inputs.config_of(JOBS[job]))
    assert round(model.num_parameters() / 1e9, 2) == billions


def test_a_claim_waits_for_memory():
    memory, granted = MemoryClaims(10), threading.Event()

    def claim_too_much():
        with memory.claim(99, 0):
            granted.set()

    with memory.claim(4, 1), memory.claim(6, 1):
        (thread := threading.Thread(target=claim_too_much)).start()
        assert not granted.wait(0.05)
    thread.join()
    assert granted.is_set()


@pytest.fixture
def sample():
    profile = StepKernels(4, {"matmul": KernelTime(100.0, 7), "ours": KernelTime(50.0, 9)})
    rows = [
        timed("rooftile", 100, 200, 600, peak_mib=2048.0, profile=profile, versions={"trl": "1.20"}),
        timed("rooftile@old", 110, 220, 660, versions={"trl": "1.20"}),
        timed("plain", 400, 800, 2400, host="other"),
        timed("liger", 50, 50, 50, loss=12.1),
        timed("compile", -9000, -3000, 1800, versions={"trl": "1.15"}),
        Row("sft-lora", "unsloth", "unavailable", "unsloth is not installed"),
    ]
    return TrainerRun("2026-01-02T03:04:05+00:00", "H200", rows)


def test_a_file_is_shown(sample, tmp_path, capsys):
    results.save(sample, tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == sample
    assert main(["bench", "--show", str(tmp_path / "run.json")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "rooftile 200 1.00 75% 2.0 41* 0.000% 1.5" in lines
    assert "compile 1800 3.00 41* 0.000% 1.5" in lines
    assert "compile: recompiled in 2 steps of 12.0 s in all, which its time leaves out" in lines
    assert "liger: wrong (its first loss is 0.83% from the plain trainer's)" in lines
    assert "plain: timed on another host" in lines
    assert "* Other processes were warming up meanwhile." in lines


def test_a_wrong_loss_of_ours_fails_the_command(sample, tmp_path):
    results.save(replace(sample, rows=[timed("rooftile", 1, loss=13.0), timed("plain", 1)]), tmp_path / "run.json")
    assert main(["bench", "--show", str(tmp_path / "run.json")]) == 1


def test_the_page_has_the_table(sample):
    section = runpy.run_path(str(ROOT / "tools/report.py"))["trainer_section"](sample)
    assert "| Job | rooftile | plain | liger | compile | unsloth | Best peer / ours |" in section
    assert "| sft-lora | 200 (2.0) | 800 |  | 1800 |  | 3.00 |" in section
    assert "| Job | rooftile@old |" in section and "| sft-lora | 220 |" in section
    assert "| sft-lora | 75%; 41 s† |" in section
    assert "trl 1.20. Some rows needed trl 1.15." in section
    assert "- sft-lora, unsloth: unavailable (unsloth is not installed)" in section


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer softmax", "trainer cannot run together with ops"),
        ("softmax --workers 2", "--workers is only for trainer"),
        ("trainer --shape 4x4", "trainer does not take --shape"),
        ("trainer --job sft", "--variant must be one of sft-lora"),
        ("trainer --provider tiger", "--provider tiger matches none of rooftile, plain"),
        ("trainer --row dpo:tiger", "--row dpo:tiger matches no job"),
        ("trainer --env tiger=A=1", "--env tiger matches no job"),
        ("trainer --row dpo --job grpo", "no row matches all of"),
        ("trainer --path tiger@old=.", "the column tiger@old must begin with one of rooftile"),
        ("trainer --path rooftile@old=.", "must name a folder that holds the package rooftile"),
        ("trainer --output ops.json", "--output must be a new file or one of trainer's"),
        ("trainer --output run.json", "run.json has results from H200"),
        ("--show run.json ops.json", "cannot put trainer's results beside those of ops"),
        ("--show empty.json", 'rows.0: the status "ok" needs first_step'),
    ],
)
def test_mistakes_get_one_line_and_change_no_file(sample, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    results.save(sample, Path("run.json"))
    Path("ops.json").write_bytes((ROOT / "tests/data/results-v1.json").read_bytes())
    empty = json.loads(Path("run.json").read_text())
    empty["rows"][0]["steps"] = []
    Path("empty.json").write_text(json.dumps(empty))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert main(["bench", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.glob("*.json")} == before


def test_a_deadline_leaves_a_whole_file_and_no_process(bench):
    before = psutil.Process().children()
    status, rows = bench("--job", "dpo", "--workers", 2, "--deadline", 0.3)
    assert status == 0
    assert [row.status for row in rows.values()] == ["unfinished"] * 5
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_the_command_from_start_to_rerun(bench, tmp_path):
    # The other checkout is this package under another version, with an empty benchmark of its own.
    other = tmp_path / "other/rooftile"
    (other / "bench").mkdir(parents=True)
    (other / "bench/__init__.py").touch()
    source = Path(rooftile.__file__)
    for entry in source.parent.iterdir():
        if entry.name not in ("bench", "__init__.py", "__pycache__"):
            (other / entry.name).symlink_to(entry)
    (other / "__init__.py").write_text(source.read_text() + '__version__ = "other"\n')
    # This stand-in for TRL crashes the process that imports it, or seems to be missing.
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/trl.py").write_text("import os\nif 'CRASH' in os.environ: os._exit(1)\nimport no_such_module")
    common = "--job", "sft-small", "--workers", 2, "--models", tmp_path / "models", "--env", "*=ROOFTILE_BACKEND=torch"
    broken = "--path", f"[pc]*={tmp_path / 'broken'}"

    chosen = "--provider", "[rpc]*", "--path", f"rooftile@other={other.parent}"
    status, rows = bench(*common, *chosen, *broken, "--env", "compile=CRASH=1")
    assert status == 0
    assert {name.partition(":")[2]: row.reason or row.versions["rooftile"] for name, row in rows.items()} == {
        "rooftile": rooftile.__version__,
        "rooftile@other": "other",
        "plain": "no_such_module is not installed",
        "compile": "its process crashed",
    }
    assert rows["sft-small:rooftile"].first_step.beside_others

    _, resumed = bench(*common, "--provider", "[rp]*", "--resume")
    assert not resumed["sft-small:plain"].first_step.beside_others
    assert resumed == rows | {"sft-small:plain": resumed["sft-small:plain"]}
    assert bench(*common, *broken, "--row", "plain")[1] == resumed


@pytest.mark.slow
def test_the_compiled_peer_compiles_each_layer(train, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **options: compiled.append(options))
    assert train("sft-lora", "compile").status == "ok"
    assert compiled == [{"dynamic": True}] * 2
