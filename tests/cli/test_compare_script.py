"""`rooftile compare --script`. Each comparison starts two processes, so most are slow."""

import json
import os
import subprocess
import sys

import pytest
from models import printed_as_ran

from rooftile.cli import main

# This script sets no seed, and does everything that the command must keep from happening.
CARELESS = """
import atexit, json, pathlib, random, sys
import numpy, torch, transformers
from transformers.integrations import TensorBoardCallback

def trace(event):
    with open("events", "a") as file:
        print(event, file=file)

class Tracker(TensorBoardCallback):
    def __init__(self):
        pass
    def on_train_begin(self, *args, **kwargs):
        trace("tracked")

class Own(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, lr_scheduler, **kwargs):
        trace(f"step {state.global_step} rate {lr_scheduler.get_last_lr()[0]:.2f}")
        model.save_pretrained("output")
        pathlib.Path(args.output_dir, "notes").write_text("later")
        control.should_save = True
    def on_log(self, *args, **kwargs):
        trace("logged")
    def on_save(self, *args, **kwargs):
        trace("saved")
    def on_train_end(self, *args, **kwargs):
        trace("ended")

trace(sys.argv[1:])
atexit.register(trace, "exit handler")
transformers.Trainer.init_hf_repo = lambda *args, **kwargs: trace("made a repository")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
rows = [torch.tensor([random.randrange(50), *numpy.random.randint(50, size=5)]) for _ in range(16)]
settings = transformers.TrainingArguments(
    "output", max_steps=10, learning_rate=0.1, optim="sgd", per_device_train_batch_size=2,
    gradient_accumulation_steps=2, logging_steps=1, save_steps=1, eval_strategy="steps", save_total_limit=1,
    load_best_model_at_end=True, push_to_hub=True, report_to="tensorboard", dataloader_num_workers=1,
)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data[:2], callbacks=[Tracker, Own])
try:
    trainer.train()
except BaseException:
    trace("except")
finally:
    trace("finally")
trace("after")
"""
PREAMBLE = """
import pathlib, sys, torch, transformers, rooftile
from models import tiny, trainer
"""
TRL = """
import datasets, peft, trl
kind, texts = sys.argv[1], ["one two three", "four five", "six seven eight nine", "ten"]
settings = {"max_steps": 50, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "bf16": False}
options = {"processing_class": transformers.ByT5Tokenizer()}
options |= {"peft_config": peft.LoraConfig(target_modules="all-linear")}
columns = {"SFT": {"text": texts}, "DPO": {"prompt": texts, "chosen": texts[::-1], "rejected": texts}}
if kind == "GRPO":
    settings |= {"num_generations": 2, "max_completion_length": 4, "log_completions": True}
    options["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
data = datasets.Dataset.from_dict(columns.get(kind, {"prompt": texts}))
settings = getattr(trl, f"{kind}Config")("output", **settings)
getattr(trl, f"{kind}Trainer")(tiny(vocab_size=384), args=settings, train_dataset=data, **options).train()
"""
# From the second step on, this script changes the loss of the run that has rooftile's callback.
SKEWED = """
run = trainer(tiny({options}), "output")
ours = any(type(x).__name__ == "RooftileCallback" for x in run.callback_handler.callbacks)
compute = run.compute_loss
run.compute_loss = lambda *x, **named: compute(*x, **named) * ({factor} if ours and run.state.global_step else 1)
run.train()
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Return a function from a script's source and the command's flags to the status and the JSON file."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)

    def run(source, flags=""):
        (tmp_path / "train.py").write_text(source)
        status = main(["compare", "--script", "train.py", "--output", "result.json", *flags.split()])
        return status, json.loads((tmp_path / "result.json").read_text()) if status < 2 else None

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_script_is_stopped_and_leaves_nothing(compare, tmp_path, capfd):
    for name in "checkpoint-1", "checkpoint-2":
        (tmp_path / "output" / name).mkdir(parents=True)
    (tmp_path / "output/notes").write_text("earlier")
    before = contents(tmp_path / "output")
    status, result = compare(CARELESS, "--steps 3 --without rope -- --steps 7 -- x")
    assert status == 0 and result["match"] and result["format_version"] == 1 and result["tolerance"] == 1e-3
    assert {"model", "text", "device", "rooftile", "dtype", "weights", "lora", "qlora", "fp8"} <= result["job"].keys()
    for run in result["runs"].values():
        assert len(run["losses"]) == 3 and run["tokens_per_s"] > 0 and run["peak_bytes"] > 0
    # The rates are those of the script's own schedule of ten steps.
    events = ["['--steps', '7', '--', 'x']", "step 1 rate 0.09", "step 2 rate 0.08", "step 3 rate 0.07"]
    assert (tmp_path / "events").read_text().splitlines() == events * 2
    assert contents(tmp_path / "output") == before
    output, errors = capfd.readouterr()
    assert "The losses match" in output and printed_as_ran(errors).count("mlp") == 1 and "rope" not in errors


@pytest.mark.slow
def test_a_resumed_script_gives_the_losses_that_it_logs_alone(compare, tmp_path, capfd):
    source = f"""{PREAMBLE}
run = trainer(tiny(), "output", {{"logging_steps": 1, "save_steps": 1}})
run.args.max_steps = 4
run.train(resume_from_checkpoint=any(pathlib.Path(run.args.output_dir).glob("checkpoint-*")))
"""
    subprocess.run([sys.executable, "-c", source], check=True)
    history = json.loads((tmp_path / "output/checkpoint-4/trainer_state.json").read_text())["log_history"]
    for step in 3, 4:
        (tmp_path / f"output/checkpoint-{step}").rename(tmp_path / f"output/later-{step}")
    before = contents(tmp_path / "output")
    status, result = compare(source)
    assert status == 0 and contents(tmp_path / "output") == before
    assert result["runs"]["plain"]["losses"] == pytest.approx([step["loss"] for step in history[2:]])
    output = capfd.readouterr().out
    assert f"resume from {tmp_path}/output/checkpoint-2" in output and "ended before step 20" in output


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl(kind, compare, tmp_path):
    status, result = compare(PREAMBLE + TRL, f"--steps 3 -- {kind}")
    assert status == 0 and result["job"]["trainer"] == f"{kind}Trainer" and result["job"]["lora"]
    assert result["match"] or kind == "GRPO"
    assert all(len(run["losses"]) == 3 and run["tokens_per_s"] > 0 for run in result["runs"].values())
    assert not (tmp_path / "output").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "factor", "flags", "status", "verdict"),
    [
        ("", "1.05", "", 1, "THE LOSSES PART"),
        ("", "1.05", "--tolerance 0.1", 0, "The losses match"),
        ("attention_dropout=0.5", "1.05", "", 0, "From step 1, the model drew random numbers"),
        ("attention_dropout=0.5", "torch.nan", "", 1, "THE LOSSES PART"),
    ],
)
def test_the_verdict(options, factor, flags, status, verdict, compare, capfd):
    found, result = compare(PREAMBLE + SKEWED.format(options=options, factor=factor), flags)
    assert found == status and verdict in capfd.readouterr().out
    assert bool(result["inconclusive"]) == verdict.startswith("From")


@pytest.mark.slow
def test_data_that_no_seed_fixes_gets_no_verdict(compare):
    source = f"""{PREAMBLE}
run = trainer(tiny(), "output")
if pathlib.Path("seen").exists():
    run.train_dataset = [dict.fromkeys(row, row["input_ids"].flip(0) // 2) for row in run.train_dataset]
pathlib.Path("seen").touch()
run.train(resume_from_checkpoint=True)
"""
    status, result = compare(source, "--tolerance 1e-6")
    assert status == 0 and not result["match"] and "different tokens" in result["inconclusive"]


@pytest.mark.slow
def test_the_plain_run_is_plain_though_the_script_patches(compare, tmp_path):
    source = f"""{PREAMBLE}
from rooftile.integrations.trainer import RooftileCallback
model = tiny()
report = rooftile.patch(model)
class Show(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        with open("fused", "a") as file:
            print(bool(report.ran), file=file)
trainer(model, "output", callbacks=[RooftileCallback(), Show]).train()
"""
    assert compare(source, "--steps 1")[0] == 0
    assert (tmp_path / "fused").read_text().split() == ["False", "True"]


CRASHES_IN_TRAINING = f"""{PREAMBLE}
try:
    trainer(tiny(), "output", compute_loss_func=lambda *args, **kwargs: 1 / 0).train()
finally:
    pathlib.Path("saved").touch()
"""
FAILURES = {
    "import sys; sys.exit(3)": "called sys.exit(3)",
    "import os; os._exit(4)": "ended with status 4",
    "def": "raised SyntaxError",
    PREAMBLE + "trainer(tiny(), 'output')": "built a trainer, but never called its train()",
    CRASHES_IN_TRAINING: "raised ZeroDivisionError: division by zero",
}


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "built no Trainer"), *(pytest.param(*x, marks=pytest.mark.slow) for x in FAILURES.items())],
    ids=["built no Trainer", *FAILURES.values()],
)
def test_a_script_that_does_not_train(source, message, compare, tmp_path, capfd):
    assert compare(source)[0] == 2
    assert f"in the plain run, train.py {message}" in capfd.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--script absent.py", "there is no script absent.py"),
        ("--script x.py --lora --batch-size 2", "--batch-size, --lora cannot be used with --script"),
        ("--script x.py --data x --peer compile", "--data, --peer cannot be used with --script"),
        ("train.py", "write --script FILE"),
    ],
)
def test_arguments_that_cannot_work(arguments, message, capsys):
    assert main(["compare", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_launcher_is_refused(compare, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert compare("")[0] == 2
    assert "without a launcher" in capsys.readouterr().err
