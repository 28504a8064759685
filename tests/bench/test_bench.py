import json
import os
from dataclasses import replace

import pytest
import torch
from harness import DEVICE

import rooftile
from rooftile.bench import measure, results, runner, timing
from rooftile.bench.providers import WORKLOADS
from rooftile.bench.workload import Case
from rooftile.cli import main

CEILINGS = timing.Ceilings(1e9, 1e9)
CASE = Case("cross_entropy", (6, 40), "plain", "float32")
SHAPES = {
    **dict.fromkeys(["linear_cross_entropy", "linear_token_logprobs"], (6, 16, 40)),
    "grpo_loss": (3, 2, 40),
    "linear_grpo_loss": (3, 2, 16, 40),
    "fp8_linear": (32, 48, 32),
    "lora_linear": (6, 24, 40, 4),
    "linear_divergence": (6, 16, 24, 40),
    "moe": (6, 16, 8, 4, 2),
    "grouped_linear": (12, 16, 8, 3),
    "attention": (2, 2, 1, 12, 8),
    "neighborhood_attention": (2, 1, 9, 8, 3),
    "causal_conv1d": (3, 12, 8, 4),
    "rope": (3, 2, 1, 5, 16),
}


@pytest.fixture(autouse=True)
def _restore_backend():
    yield
    rooftile.set_backend(None)


@pytest.fixture
def measure_peer(monkeypatch):
    def run(function):
        monkeypatch.setitem(WORKLOADS[CASE.op].peers, "torch-peer", lambda case: function)
        return measure.measure(CASE, "torch-peer", DEVICE, CEILINGS, 0.01)

    return run


@pytest.mark.parametrize(
    ("op", "variant"), [(op, v) for op in WORKLOADS if op != "training_step" for v in WORKLOADS[op].variants]
)
@pytest.mark.parametrize("provider", ["rooftile-triton", "torch-eager"])
@pytest.mark.thin
def test_every_variant_agrees_with_its_reference(op, variant, provider, monkeypatch):
    monkeypatch.setattr(measure, "_BLOCK", 160)
    if DEVICE.type == "cpu":
        # The check needs one run, and timing the interpreter takes nine more.
        monkeypatch.setattr(timing, "median_ms", lambda *_: timing.Times(1, 1))
    case = Case(op, SHAPES.get(op, (6, 40)), variant, "float32")
    if not WORKLOADS[op].takes(case, provider):
        pytest.skip("this provider does not take the variant")
    row = measure.measure(case, provider, DEVICE, CEILINGS, 0.001)
    if "has no FP8" in row.reason or "declines" in row.reason:
        pytest.skip(row.reason)
    assert (row.status, row.reason) == ("ok", "")
    assert row.error < WORKLOADS[op].tolerances.get(variant, 1e-5)


def test_an_op_with_no_gradient(tmp_path, capsys):
    row = measure.measure(Case("amax", (6, 40), "plain", "float32"), "torch-eager", DEVICE, CEILINGS, 0.001)
    assert (row.forward.floor_ms, row.forward_backward) == (pytest.approx(960e-6), None)
    results.save(results.Run("today", None, "a card", "generic", {}, *CEILINGS, [row]), tmp_path / "run.json")
    assert main(["bench", "--show", str(tmp_path / "run.json")]) == 0
    assert "torch-eager" in capsys.readouterr().out
    assert (tmp_path / "run-amax.png").exists()


def test_floors():
    for variant, passes in ("plain", 2), ("per-token", 3):
        row = measure.measure(replace(CASE, variant=variant), "torch-eager", DEVICE, CEILINGS, 0.001)
        assert (row.forward.floor_ms, row.forward_backward.floor_ms) == pytest.approx((960e-6, passes * 960e-6))
    for variant, matmuls in {"plain": 3, "frozen": 2, "half-ignored": 1.5}.items():
        case = Case("linear_cross_entropy", (6, 16, 40), variant, "float32")
        row = measure.measure(case, "torch-eager", DEVICE, CEILINGS, 0.001)
        assert row.forward_backward.floor_ms == pytest.approx(matmuls * 2 * 6 * 16 * 40e-6)


@pytest.mark.parametrize("spoil", [0.0, float("nan")])
def test_one_wrong_gradient_is_not_timed(measure_peer, spoil):
    def peer(input, target):
        input = input.clone()
        if input.requires_grad:
            input.register_hook(lambda grad: torch.cat([grad[:-1], grad[-1:] * spoil]))
        return torch.nn.functional.cross_entropy(input, target)

    row = measure_peer(peer)
    assert (row.status, row.forward, row.forward_backward) == ("wrong", None, None)


def test_a_peer_that_overwrites_gets_fresh_inputs(measure_peer):
    seen = []

    def peer(input, target):
        seen.append(input.detach().clone())
        return rooftile.cross_entropy(input, target, overwrite_input=True)

    assert measure_peer(peer).status == "ok"
    assert len(seen) > 10
    assert all(torch.equal(x, seen[0]) for x in seen)


def test_a_peer_that_raises(measure_peer):
    row = measure_peer(lambda input, target: 1 / 0)
    assert (row.status, row.reason) == ("failed", "ZeroDivisionError: division by zero")


def test_peak_memory():
    def step():
        held = torch.empty(2**20, dtype=torch.uint8, device=DEVICE)
        for _ in range(3):
            held.new_empty(2**18)

    assert timing.peak_memory(step, DEVICE) == 2**20 + 2**18


@pytest.mark.parametrize(("host", "whole", "lead"), [(0.5, 0.6, 1), (2, 3.2, 4), (1.8, 4.9, 0), (7, 7.1, 0)])
def test_only_a_short_step_that_the_host_may_hold_up_rests_the_device(host, whole, lead):
    assert timing.lead_ms(host, whole) == lead


def crash(*args):
    os._exit(1)


@pytest.mark.slow
def test_a_renewed_runner_has_a_new_process():
    with runner.Runner(torch.device("cpu")) as worker:
        worker.renew(2)
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first
        worker.renew(1)
        assert worker.call(os.getpid) != first


@pytest.mark.slow
def test_a_crash_fails_alone():
    with runner.Runner(torch.device("cpu")) as worker:
        assert worker.attempt(crash, CASE, "torch-eager").reason == "its process crashed"
        assert worker.attempt(measure.measure, CASE, "torch-eager", timing.Ceilings(1, 1), 0.001).status == "ok"


def test_command(tmp_path, capsys):
    path = tmp_path / "new" / "a.json"
    chosen = ["--provider", "rooftile-torch", "--provider", "transformer-*", "--seconds", "0.001", "--tag", "a"]
    assert main(["bench", "cross_entropy", "--shape", "3x2x40", *chosen, "--output", str(path)]) == 0
    assert "rooftile-torch@a" in capsys.readouterr().out
    run = results.load(path)
    assert [(row.case.shape, row.provider) for row in run.measurements] == [
        ((3, 2, 40), "rooftile-torch"),
        ((3, 2, 40), "transformer-engine"),
    ]
    assert run.versions["torch"] == torch.__version__
    assert (tmp_path / "new" / "a-cross_entropy.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "b.json").write_text(json.dumps(json.loads(path.read_text()) | {"tag": "b"}))
    assert main(["bench", "--show", str(path), str(tmp_path / "b.json")]) == 0
    output = capsys.readouterr().out
    assert "rooftile-torch@a" in output
    assert "rooftile-torch@b" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("conv", "OP must be one of cross_entropy"),
        ("--shape 4x4", "--shape needs the op"),
        ("linear_cross_entropy --shape 4x4", "must be TOKENSxHIDDENxCLASSES, got 4x4"),
        ("cross_entropy --variant frozen", "--variant must be one of"),
        ("cross_entropy --variant plain --variant frozn", "--variant must be one of"),
        ("--provider tiger", "--provider tiger matches none of rooftile-triton"),
        ("--show missing.json", "cannot read missing.json"),
        ("--output .", "cannot write ."),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_info(monkeypatch, capsys):
    monkeypatch.setenv("ROOFTILE_BACKEND", "triton")
    monkeypatch.setenv("ROOFTILE_PROFILE", "sm80")
    assert main(["info"]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert ["torch", torch.__version__] in rows
    assert dict(rows)["profile"] == "sm80"
    assert dict(rows)["linear_cross_entropy"].startswith("triton (chosen by name")
    monkeypatch.setenv("ROOFTILE_BACKEND", "fast")
    assert main(["info"]) == 2
