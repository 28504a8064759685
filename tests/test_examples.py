import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICE

from rooftile.cli import main
from rooftile.runtime.devices import fp8_formats

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_grpo_raises_the_reward():
    rewards = [reward for reward, _ in runpy.run_path(str(EXAMPLES / "grpo.py"))["train"](80)]
    assert rewards[0] < 0.15
    assert min(rewards[-5:]) > 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_a_captured_step_follows_the_eager_one(lora):
    train = runpy.run_path(str(EXAMPLES / "cuda_graph.py"))["train"]
    eager, captured = (train(30, lora, graphed)[0] for graphed in (False, True))
    assert captured == pytest.approx(eager, rel=0.02)
    assert captured[-1] < 0.9 * captured[0]


@pytest.mark.gpu
def test_a_step_is_captured_in_a_process_that_has_never_used_cudnn():
    run = subprocess.run([sys.executable, EXAMPLES / "cuda_graph.py", "--steps", "3"], capture_output=True, text=True)
    assert run.returncode == 0 and "captured" in run.stdout, run.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not fp8_formats(DEVICE), reason="this device has no FP8")
def test_fp8_follows_bf16():
    curve = list(runpy.run_path(str(EXAMPLES / "fp8.py"))["compare"](400))
    assert all(0 < abs(fp8 / plain - 1) < 0.03 for _, plain, fp8 in curve), curve
    assert curve[-1][2] < curve[0][2] / 2


def test_dpo_learns_the_preference():
    (first, _), *_, (last, accuracy) = runpy.run_path(str(EXAMPLES / "dpo.py"))["train"](12)
    assert first == pytest.approx(0.6931, abs=1e-3) and last < first / 2 and accuracy == 1


def test_distillation_nears_the_teacher():
    first, *_, last = runpy.run_path(str(EXAMPLES / "distillation.py"))["train"](30)
    assert last < first / 2


@pytest.mark.slow
def test_the_trl_script_trains_the_same_under_rooftile(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", "--script", str(EXAMPLES / "sft.py"), "--steps", "3"]) == 0
    assert "The losses match" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.safetensors"))
